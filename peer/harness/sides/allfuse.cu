// allfuse, through the C functions of peer/shim. Those functions print why they fail.
#include <map>
#include <set>

#include "../library.h"
#include "sides.h"

struct Devices;
struct Group;
extern "C" {
Devices* allfuse_open(size_t ranks, cudaStream_t* streams);
Group* allfuse_connect(const Devices*, const Pattern* patterns, size_t count);
Group* allfuse_connect_demanding(const Devices*, const Pattern* patterns, size_t count, Demand);
bool allfuse_tune(Group*, Pattern, int32_t hidden, int32_t tokens, bool cold);
bool allfuse_launch(const Group*, const Call*);
void* allfuse_begin(const Group*, const Call*, void* scratch, size_t bytes);
bool allfuse_finish(void* flight);
bool allfuse_abort(const Group*);
bool allfuse_reset(Group*);
}

namespace {

struct Build {
  Library library;
  Devices* devices;
  std::vector<cudaStream_t> streams;
};

Build const& open(int ranks, std::string const& path) {
  static std::map<std::string, Build> builds;
  if (!builds.count(path)) {
    Build build{Library(path), nullptr, std::vector<cudaStream_t>(ranks)};
    build.devices = FROM(build.library, allfuse_open)(ranks, build.streams.data());
    REQUIRE(!build.devices);
    builds.emplace(path, build);
  }
  return builds.at(path);
}

Group* connect(World const& world, Build const& build, std::optional<Demand> demand) {
  // Communicators that share contexts make way for one another, so a second would change the first's time.
  static std::set<const Build*> connected;
  REQUIRE(!connected.insert(&build).second);
  const Pattern* patterns = world.patterns.data();
  const size_t count = world.patterns.size();
  Group* group = demand ? FROM(build.library, allfuse_connect_demanding)(build.devices, patterns, count, *demand)
                        : FROM(build.library, allfuse_connect)(build.devices, patterns, count);
  REQUIRE(!group);
  return group;
}

Variant variant_of(Build const& build, Group* group, Pdl pdl) {
  const auto call_it = [group, launch = FROM(build.library, allfuse_launch)](Call const& call) {
    // The ranks have now made different calls, so the communicator is of no more use.
    if (!launch(group, &call)) give_up("error");
    return cudaSuccess;
  };
  return {"auto", pdl, call_it};
}

std::vector<Variant> variants_of(Build const& build, Group* group) {
  std::vector<Variant> variants;
  for (Pdl pdl : {Pdl::Off, Pdl::Late, Pdl::Early}) variants.push_back(variant_of(build, group, pdl));
  return variants;
}

}  // namespace

std::vector<cudaStream_t> allfuse_streams(int ranks, std::string const& path) { return open(ranks, path).streams; }

Entrant untuned_side(World const& world, std::string const& path, std::optional<Demand> demand) {
  Build const& build = open(world.ranks, path);
  Group* group = connect(world, build, demand);
  Entrant side{[variants = variants_of(build, group)](Cell const&) { return variants; }};
  side.rounds_addends = demand == Demand::HostInt8;
  side.abort = [&build, group] { REQUIRE(!FROM(build.library, allfuse_abort)(group)); };
  side.reset = [&build, group] { REQUIRE(!FROM(build.library, allfuse_reset)(group)); };
  if (demand != Demand::Copies && demand != Demand::HostCopies) return side;
  side.halves = {[group, begin = FROM(build.library, allfuse_begin)](Call const& call, void* scratch, size_t bytes) {
                   void* flight = begin(group, &call, scratch, bytes);
                   if (!flight) give_up("error");
                   return flight;
                 },
                 [finish = FROM(build.library, allfuse_finish)](void* flight) { REQUIRE(!finish(flight)); }};
  return side;
}

Side baseline_side(World const& world, std::string const& path) { return untuned_side(world, path).captured; }

Side tuned_side(World const& world, std::string const& path, std::optional<Demand> demand) {
  Build const& build = open(world.ranks, path);
  return [&build, group = connect(world, build, demand)](Cell const& cell) {
    REQUIRE(!FROM(build.library, allfuse_tune)(group, cell.pattern, cell.hidden, cell.tokens, cell.in_layer));
    return variants_of(build, group);
  };
}

Side side_without_pdl(World const& world, std::string const& path, Demand demand) {
  Build const& build = open(world.ranks, path);
  const Variant variant = variant_of(build, connect(world, build, demand), Pdl::Off);
  return [=](Cell const&) { return std::vector<Variant>{variant}; };
}
