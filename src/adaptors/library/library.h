// Makes a library adaptor's table of a class.
#pragma once

#include <unistd.h>

#include <csignal>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/numbering.h"
#include "comm/plugins/entries.h"
#include "plait/library_adaptor.h"

namespace plait::comm::library {

using Calls = std::span<const plait_library_call_t>;
using Variants = std::span<const char* const>;

/// One rank's end of a cluster. The functions are those of plait_library_adaptor_t, and throw.
class Library : public std::enable_shared_from_this<Library> {
 public:
  explicit Library(const plait_cluster_t& cluster) : rank(cluster.rank), ranks(cluster.ranks) {}
  virtual ~Library() = default;
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  /// Returns this rank's address.
  virtual std::string open(const plait_cluster_t& cluster) = 0;
  virtual void connect(const std::vector<std::string>& addresses) = 0;
  virtual void close() = 0;
  /// Of an operation that reduces. Every library has those that only move.
  virtual bool can_reduce(plait_operation_t operation, DataType type, Reduction reduction) = 0;
  virtual void start(Calls calls, void* stream) = 0;
  virtual bool test() = 0;

  const int rank;
  const int ranks;
};

inline bool is_transfer(const plait_library_call_t& call) { return call.operation <= PLAIT_RECV; }

inline bool is_reducing(plait_operation_t operation) {
  return operation == PLAIT_REDUCE || operation == PLAIT_ALL_REDUCE ||
         operation == PLAIT_REDUCE_SCATTER;
}

inline bool is_extreme(Reduction reduction) {
  return reduction == Reduction::kMax || reduction == Reduction::kMin;
}

inline bool is_half(DataType type) { return is_floating(type) && size_of(type) == 2; }

inline size_t bytes_of(const plait_library_call_t& call) {
  return call.count * size_of(type_numbered(call.type).value());
}

/// What the variant "ALGO=Ring PROTO=LL" gives for the key "ALGO"; "" if it has no such key.
inline std::string value_in(std::string_view variant, const std::string& key) {
  const size_t start = variant.find(key + '=');
  variant.remove_prefix(start == variant.npos ? variant.size() : start + key.size() + 1);
  return std::string(variant.substr(0, variant.find(' ')));
}

/// What a Library with windows is too. The functions are again the table's.
class WithWindows {
 public:
  virtual void* allocate_window(size_t bytes) = 0;
  virtual void start_window(void* memory, size_t bytes) = 0;
  virtual void find_window(const void* memory, plait_library_window_t& window) = 0;
  virtual void close_window(const void* memory) = 0;

 protected:
  ~WithWindows() = default;
};

/// Its own entries lead to a Library that `create` makes.
struct Table : plait_library_adaptor_t {
  struct Parts {
    const char* name;
    const char* device = nullptr;
    void (*prepare)() = [] {};  ///< The body of `load`.
    Library* (*create)(const plait_cluster_t&);
    Variants (*variants)() = [] { return Variants(); };
    void (*free_window)(void* memory) = nullptr;  ///< If the Library is WithWindows.
  };

  explicit Table(const Parts& parts) : plait_library_adaptor_t(), parts(parts) {
    head = head_of<plait_library_adaptor_t>(parts.name);
    device = parts.device;
    load = [](const plait_adaptor_t* self) { return guarded(of(self).parts.prepare); };
    open = [](const plait_adaptor_t* self, const plait_cluster_t* cluster, plait_bytes_t* address,
              void** handle) {
      return guarded([&] {
        const WithoutPipeSignal shield;
        const std::shared_ptr<Library> library(of(self).parts.create(*cluster));
        auto* const opened = new Opened{library, library->open(*cluster)};
        *address = {opened->address.data(), opened->address.size()};
        *handle = opened;
      });
    };
    connect = [](void* handle, const plait_bytes_t* addresses) {
      return guarded([&] {
        const auto library = in(handle).shared_from_this();
        std::vector<std::string> all;
        for (const plait_bytes_t& each : std::span(addresses, library->ranks)) {
          all.emplace_back(static_cast<const char*>(each.data), each.size);
        }
        library->connect(all);
      });
    };
    close = [](void* handle) {
      // A forked child has none of the library's threads, and shares its sockets.
      if (auto* const opened = static_cast<Opened*>(handle); opened->process == getpid()) {
        guarded([&] { opened->library->close(); });
        delete opened;
      }
    };
    supports = [](void* handle, plait_operation_t operation, plait_type_t type,
                  int reduction) -> int {
      if (!is_reducing(operation)) {
        return operation <= PLAIT_ALL_GATHER && type == PLAIT_UINT8;
      }
      const auto own_type = type_numbered(type);
      const auto own = reduction_numbered(reduction);
      return own_type && own && reduction != PLAIT_AVERAGE && reduction != PLAIT_SCALED_SUM &&
             in(handle).can_reduce(operation, *own_type, *own);
    };
    start = [](void* handle, const plait_library_call_t* calls, size_t count, void* stream) {
      return guarded([&] { in(handle).start({calls, count}, stream); });
    };
    test = [](void* handle, int* done) { return guarded([&] { *done = in(handle).test(); }); };
    variant = [](const plait_adaptor_t* self, int index) {
      Variants variants;
      guarded([&] { variants = of(self).parts.variants(); });
      return static_cast<size_t>(index) < variants.size() ? variants[index] : nullptr;
    };
    if (parts.free_window != nullptr) {
      add_windows();
    }
  }

  /// As plait_adaptor_entry returns it.
  const plait_adaptor_t* if_asked_for(plait_adaptor_kind_t kind) const {
    return kind == PLAIT_LIBRARY_ADAPTOR ? &head : nullptr;
  }

  Parts parts;

 private:
  /// The threads that a library starts meanwhile survive a write to a dead rank's socket.
  struct WithoutPipeSignal {
    WithoutPipeSignal() {
      sigset_t blocked;
      sigemptyset(&blocked);
      sigaddset(&blocked, SIGPIPE);
      pthread_sigmask(SIG_BLOCK, &blocked, &before);
    }
    ~WithoutPipeSignal() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before = {};
  };

  struct Opened {
    std::shared_ptr<Library> library;
    std::string address;
    pid_t process = getpid();
  };

  void add_windows() {
    allocate_window = [](void* handle, size_t bytes, void** memory) {
      return guarded([&] { *memory = windows_in(handle).allocate_window(bytes); });
    };
    free_window = [](const plait_adaptor_t* self, void* memory) {
      guarded([&] { of(self).parts.free_window(memory); });
    };
    start_window = [](void* handle, void* memory, size_t bytes) {
      return guarded([&] { windows_in(handle).start_window(memory, bytes); });
    };
    find_window = [](void* handle, const void* memory, plait_library_window_t* window) {
      return guarded([&] { windows_in(handle).find_window(memory, *window); });
    };
    close_window = [](void* handle, const void* memory) {
      return guarded([&] { windows_in(handle).close_window(memory); });
    };
  }

  static WithWindows& windows_in(void* handle) { return dynamic_cast<WithWindows&>(in(handle)); }
  static const Table& of(const plait_adaptor_t* self) {
    return *static_cast<const Table*>(reinterpret_cast<const plait_library_adaptor_t*>(self));
  }
  static Library& in(void* handle) { return *static_cast<Opened*>(handle)->library; }
};

template <class Kind>
Library* create(const plait_cluster_t& cluster) {
  return new Kind(cluster);
}

}  // namespace plait::comm::library
