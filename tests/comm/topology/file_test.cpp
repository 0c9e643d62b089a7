#include <filesystem>
#include <fstream>
#include <random>

#include "comm/topology/file_fuzz.h"
#include "comm/topology/scratch_file.h"

namespace plait::comm::hardware {
namespace {

std::string fixture() {
  std::ifstream file(std::filesystem::path(__FILE__).parent_path() /
                     "../../fixtures/topology_v1.json");
  return concat(file.rdbuf());
}

std::string fixture_with(const std::string& old, const std::string& replacement) {
  std::string text = fixture();
  for (size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += replacement.size()) {
    text.replace(at, old.size(), replacement);
  }
  return text;
}

std::string refusal_of(const std::string& text) {
  const std::string outcome = outcome_of([&] { parse_machines(text, "t.json"); });
  const std::string start = "UsageError [topology] The file t.json ";
  return outcome.starts_with(start) ? outcome.substr(start.size()) : outcome;
}

TEST(TopologyFile, VersionOneIsReadAndPrintedAsItWas) {
  const Place on_switch = {0, {"0000:30", "0000:31:00.0"}};
  const std::vector<Machine> expected = {
      {.name = "gpu*",
       .numa = {{0, 0, 0x10f}, {1, 1, 0xf0}},
       .devices = {{"0000:3b:00.0", on_switch}},
       .nics = {{"ib0", "mlx5_0", on_switch}, {"bond0", "", {1}}, {"", "mlx5_1"}},
       .file = "t.json"},
      {.name = "*", .file = "t.json"}};
  EXPECT_TRUE(parse_machines(fixture(), "t.json") == expected);
  EXPECT_EQ(text_of(expected), fixture());
}

TEST(TopologyFile, ReadsAlikeAsPeopleSaveAndTypeIt) {
  for (const std::string& text :
       {"\xEF\xBB\xBF" + fixture(), fixture_with("\n", "\r\n"), fixture_with("\n", " // x\n"),
        fixture_with("0-3,8", " 8, 0 - 3 "), fixture_with("0000:3b", "3B"),
        fixture_with("0000:3b", "00000000:3B"), fixture_with("ib0", "ib0 "),
        fixture_with(R"("mlx5_1")", R"("mlx5_1", "numa": null)")}) {
    EXPECT_EQ(text_of(parse_machines(text, "t.json")), fixture()) << text;
  }
}

TEST(TopologyFile, AFlawIsNamedWithItsPlaceAndRemedy) {
  const std::array<const char*, 3> cases[] = {
      {": 1,\n", ": 2, \"new\": 0,\n",
       "has 2 at version. This release reads version 1. Upgrade Plait, or write that version."},
      {"\"4-7\"}", "\"4-7\"},",
       "is not JSON at line 9, column 7. Check the commas and quotes there, and save it as UTF-8."},
      {"\"node\": 1", "\"node\": 1e999", "holds a number that is too large. Correct it."},
      {"\"node\": 1", "\"node\": 0", "has 0 at hosts[0].numa[1].node. List each node once."},
      {"\"node\": 1", R"("node": "1")",
       R"(has "1" at hosts[0].numa[1].node. Write a whole number from 0 to 1048576, without quotes.)"},
      {"\"node\": 1", R"("node": 1, "node": 2)",
       R"(has the key "node" twice in one object. Keep one.)"},
      {"\"node\": 1", "\"nod\": 1",
       R"(has "nod" at hosts[0].numa[1]. The keys there are "node", "socket", "cores".)"},
      {"4-7", "7-4",
       R"(has "7-4" at hosts[0].numa[1].cores. Write numbers below 8192 as in "0-3,8".)"},
      {"4-7", "4-8",
       R"(has "4-8" at hosts[0].numa[1].cores. Node 0 has some of them too. Give each core to one node.)"},
      {"3b:00.0", "3b:00",
       R"(has "0000:3b:00" at hosts[0].devices[0].pci. Write a PCI address, as in "0000:3b:00.0".)"},
      {"\"numa\": 1", "\"numa\": 2",
       R"(has 2 at hosts[0].nics[1].numa. Give a node from the host's "numa", or leave it out.)"},
      {"bond0", "ib0", R"(has "ib0" at hosts[0].nics[1].interface. List each interface once.)"},
      {"bond0", "a,b",
       R"(has "a,b" at hosts[0].nics[1].interface. Write one name of 1 to 255 bytes, without spaces or commas.)"},
      {R"("rdma": "mlx5_1")", "", R"(has {} at hosts[0].nics[2]. Give it "interface".)"},
      {"\"nics\": []", "\"nics\": 3", "has 3 at hosts[1].nics. Write a list, in square brackets."},
      {"gpu*", "*", R"(has "*" at hosts[1].name. List each host once.)"}};
  for (const auto& [old, replacement, refusal] : cases) {
    EXPECT_EQ(refusal_of(fixture_with(old, replacement)), refusal);
  }
  EXPECT_EQ(refusal_of(R"({"version": 1})"),
            R"(has {"version":1} at its top. Describe at least one host in "hosts".)");
}

TEST(TopologyFile, HasLimits) {
  EXPECT_EQ(refusal_of(std::string(1 << 20, '[')),
            "nests more than 8 levels deep. Check its brackets.");
  EXPECT_TRUE(
      refusal_of(std::string(1 << 20, ' ') + fixture()).starts_with("has more than 1048576"));
  std::string list = "[";
  for (int item = 0; item < 1024; ++item) {
    list += "{},";
  }
  EXPECT_EQ(refusal_of(list + "{}]"), "has a list of more than 1024 items. Shorten it.");
}

TEST(TopologyFile, AHostTakesTheFirstNameThatMatches) {
  EXPECT_FALSE(written_machine("gpu7"));
  const ScratchFile file(kTopologySetting, fixture_with("\"*\"", "\"head\""));
  EXPECT_EQ(written_machine("GPU7")->name, "gpu*");
  EXPECT_EQ(written_machine("head.example.org")->name, "head");
  EXPECT_EQ(outcome_of([] { written_machine("header"); }),
            concat("UsageError [topology] The file ", file.path(), " has no host whose name ",
                   "matches header. Add one, or name one \"*\", which matches any."));
}

TEST(TopologyFile, OneThatCannotBeReadFailsEveryRankEvenOnOneHost) {
  for (const char* path : {"/absent.json", "/"}) {
    const Setting file(kTopologySetting, path);
    Job(2, [](Communicator&) {})
        .expect({0, 1}, {"UsageError", concat(path, " cannot be read: "),
                         "Put it on every host, or unset PLAIT_TOPOLOGY."});
  }
}

TEST(TopologyFile, MutationsAreRefusedOrRight) {
  std::minstd_rand random(0);
  constexpr std::string_view kPieces = "0123456789 \n[]{},:.-*/\\\"\xFF";
  const std::string whole = fixture();
  int accepted = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const std::string piece = trial % 3 == 0 ? whole.substr(random() % whole.size(), trial % 80)
                                             : std::string(1, kPieces[random() % kPieces.size()]);
    const size_t at = random() % whole.size();
    accepted += accepted_machines(std::string(whole).replace(at, trial % 4, piece)).empty() ? 0 : 1;
  }
  EXPECT_GT(accepted, 20);
  EXPECT_LT(accepted, 300);
}

}  // namespace
}  // namespace plait::comm::hardware
