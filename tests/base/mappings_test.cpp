#include "base/mappings.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

namespace plait {
namespace {

TEST(Mappings, EveryByteMustMatch) {
  // Private, shared, shared and read-only, and a hole.
  const size_t page = sysconf(_SC_PAGESIZE);
  constexpr int kBoth = PROT_READ | PROT_WRITE;
  char* const first =
      static_cast<char*>(mmap(nullptr, 4 * page, kBoth, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* const second = first + page;
  ASSERT_EQ(mmap(second, 2 * page, kBoth, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0), second);
  ASSERT_EQ(mprotect(second + page, page, PROT_READ), 0);
  ASSERT_EQ(munmap(first + 3 * page, page), 0);

  EXPECT_TRUE(is_mapped_as(first + 1, page - 1, "rw-p"));
  EXPECT_FALSE(is_mapped_as(first + 1, page, "rw-p"));
  EXPECT_TRUE(is_mapped_as(second, 2 * page, "*s"));
  EXPECT_FALSE(is_mapped_as(second, 2 * page, "rw-s"));
  EXPECT_FALSE(is_mapped_as(second - 1, 2, "*s"));
  EXPECT_FALSE(is_mapped_as(second, 2 * page + 1, "*s"));
  EXPECT_TRUE(is_mapped_as(first, 0, "*s"));
  munmap(first, 3 * page);
}

}  // namespace
}  // namespace plait
