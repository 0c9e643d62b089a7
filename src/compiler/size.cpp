#include "compiler/size.h"

#include <algorithm>
#include <iterator>

namespace plait::compiler {

Size::Size(int64_t constant) { add({}, constant); }

Size Size::symbol(int number) {
  Size size;
  size.add({number}, 1);
  return size;
}

void Size::add(const Product& product, int64_t factor) {
  terms_[product] += factor;
  if (terms_[product] == 0) {
    terms_.erase(product);
  }
}

std::optional<int64_t> Size::constant() const {
  if (terms_.empty()) {
    return 0;
  }
  const auto& [product, factor] = *terms_.rbegin();
  return product.empty() ? std::optional(factor) : std::nullopt;
}

std::optional<int> Size::as_symbol() const {
  if (terms_.size() != 1) {
    return std::nullopt;
  }
  const auto& [product, factor] = *terms_.begin();
  return factor == 1 && product.size() == 1 ? std::optional(product[0]) : std::nullopt;
}

int64_t Size::at(std::span<const int64_t> symbols) const {
  int64_t sum = 0;
  for (const auto& [product, factor] : terms_) {
    int64_t term = factor;
    for (const int symbol : product) {
      term *= symbols[symbol];
    }
    sum += term;
  }
  return sum;
}

std::optional<Size> Size::divided_by(const Size& divisor) const {
  if (divisor.terms_.empty()) {
    return std::nullopt;
  }
  // Long division. Multiplying two products by a third keeps this order between them.
  const auto leading = [](const Size& size) {
    return *std::ranges::max_element(
        size.terms_, {}, [](const auto& term) { return std::pair(term.first.size(), term.first); });
  };
  const auto [lower, lower_factor] = leading(divisor);
  Size quotient;
  for (Size rest = *this; !rest.terms_.empty(); rest = *this - quotient * divisor) {
    const auto [upper, upper_factor] = leading(rest);
    if (upper_factor % lower_factor != 0 || !std::ranges::includes(upper, lower)) {
      return std::nullopt;
    }
    Product product;
    std::ranges::set_difference(upper, lower, std::back_inserter(product));
    quotient.add(product, upper_factor / lower_factor);
  }
  return quotient;
}

std::string Size::text() const {
  std::string text;
  for (const auto& [product, factor] : terms_) {
    std::string part = factor != 1 || product.empty() ? std::to_string(factor) : "";
    for (const int symbol : product) {
      part += (part.empty() ? "s" : " * s") + std::to_string(symbol);
    }
    text.insert(0, text.empty() ? part : part + " + ");
  }
  return text.empty() ? "0" : text;
}

Size operator+(Size left, const Size& right) {
  for (const auto& [product, factor] : right.terms_) {
    left.add(product, factor);
  }
  return left;
}

Size operator*(const Size& left, const Size& right) {
  Size result;
  for (const auto& [one, one_factor] : left.terms_) {
    for (const auto& [other, other_factor] : right.terms_) {
      Size::Product product;
      std::ranges::merge(one, other, std::back_inserter(product));
      result.add(product, one_factor * other_factor);
    }
  }
  return result;
}

Size product_of(std::span<const Size> sizes) {
  Size product = 1;
  for (const Size& size : sizes) {
    product = product * size;
  }
  return product;
}

Layout Layout::contiguous(const Sizes& sizes) {
  Layout layout{sizes, Sizes(sizes.size(), 1), 0};
  for (size_t dim = sizes.size(); dim > 1; --dim) {
    layout.strides[dim - 2] = layout.strides[dim - 1] * sizes[dim - 1];
  }
  return layout;
}

bool Layout::is_dense() const {
  std::vector<size_t> left;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) {
      left.push_back(dim);
    }
  }
  for (Size covered = 1; !left.empty();) {
    const auto next = std::ranges::find(left, covered, [&](size_t dim) { return strides[dim]; });
    if (next == left.end()) {
      return false;
    }
    covered = covered * sizes[*next];
    left.erase(next);
  }
  return offset == 0;
}

}  // namespace plait::compiler
