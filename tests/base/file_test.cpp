#include "base/file.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "base/error.h"

namespace plait {
namespace {

TEST(Draft, ReplacesTheFileWholeOrLeavesNothing) {
  std::string folder = testing::TempDir() + "plait-draft-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const std::string path = folder + "/file";
  const auto contents = [&] { return concat(std::ifstream(path).rdbuf()); };
  std::ofstream(path) << "old";
  std::ofstream(path + ".partial") << "what a crash left";
  {
    const Draft one(path);
    const Draft other(path);
    const Draft only(path, ".partial");
    one.write("one");
    other.write("the other");
    only.write("only");
    EXPECT_EQ(contents(), "old");
    only.publish();
    EXPECT_EQ(contents(), "only");
    one.publish();
  }
  EXPECT_EQ(contents(), "one");
  EXPECT_EQ(std::filesystem::remove_all(folder), 2);
}

}  // namespace
}  // namespace plait
