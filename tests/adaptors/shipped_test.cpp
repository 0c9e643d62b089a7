#include <gtest/gtest.h>

#include "comm/job.h"
#include "comm/plugins/registry.h"

namespace plait::comm {
namespace {

TEST(Shipped, EachHasATableOfItsNameOrSaysWhatToInstall) {
  Job(1, [](SharedStore&, const Group&) {
    for (const Shipped& each : shipped_adaptors()) {
      const std::string outcome = outcome_of(
          [&] { EXPECT_EQ(find_adaptor(each.kind, std::string(each.name)).name, each.name); });
      EXPECT_TRUE(outcome == "ok" || outcome.ends_with(concat(each.needs, ", and rebuild Plait.")))
          << outcome;
    }
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
