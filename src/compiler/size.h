#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace plait::compiler {

/// A size, stride or offset: a polynomial in a graph's symbols s0, s1 and so on. Equal polynomials
/// compare equal however they were built.
class Size {
 public:
  /// Symbols in rising order, with repeats.
  using Product = std::vector<int>;

  Size(int64_t constant = 0);
  static Size symbol(int number);

  /// Each product's factor, which is never 0.
  const std::map<Product, int64_t>& terms() const { return terms_; }
  std::optional<int64_t> constant() const;
  /// If it is one symbol and nothing else.
  std::optional<int> as_symbol() const;
  int64_t at(std::span<const int64_t> symbols) const;
  /// Nothing unless the quotient is a polynomial too.
  std::optional<Size> divided_by(const Size& divisor) const;
  /// Such as "2 * s0 * s1 + -1".
  std::string text() const;

  friend Size operator+(Size left, const Size& right);
  friend Size operator*(const Size& left, const Size& right);
  friend Size operator-(const Size& left, const Size& right) { return left + right * -1; }
  friend bool operator==(const Size&, const Size&) = default;

 private:
  void add(const Product& product, int64_t factor);

  std::map<Product, int64_t> terms_;
};

using Sizes = std::vector<Size>;

Size product_of(std::span<const Size> sizes);

/// Where a tensor's elements lie in its storage, counted in elements.
struct Layout {
  Sizes sizes, strides;
  Size offset;

  /// Row-major.
  static Layout contiguous(const Sizes& sizes);

  Size elements() const { return product_of(sizes); }
  /// Whether some order of its dims is contiguous from offset 0.
  bool is_dense() const;

  friend bool operator==(const Layout&, const Layout&) = default;
};

}  // namespace plait::compiler
