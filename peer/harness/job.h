// What `compare` asks of one process of the harness. It comes on standard input, an item a line:
//
//   ranks COUNT
//   side NAME [LIBRARY]
//   cell SETTING PATTERN HIDDEN TOKENS
//   skip KEY          a case that is done, or a variant that has failed
//   inputs FILE       bf16 elements to repeat as the inputs, in place of normal numbers
//   dump FOLDER       for the FP8 outputs of each right case
#pragma once
#include <algorithm>
#include <istream>
#include <set>

#include "side.h"

enum class Setting {
  Layer, Alone,
  // A prefill's block: its GEMMs alone, with the call after them, and with the call in two bands.
  Block, BlockInTurn, BlockInBands,
  // The settings from here on time a single call, and all but the first have a late rank.
  InStep, Late3Ms, Late30Ms, BesideKernels, BesideUpload, BesideDownload, Abort
};
inline bool is_block(Setting setting) { return setting >= Setting::Block && setting < Setting::InStep; }
inline bool has_single_call(Setting setting) { return setting >= Setting::InStep; }
inline bool is_work_beside(Setting setting) {
  return setting >= Setting::BesideKernels && setting <= Setting::BesideDownload;
}

// A cell with its setting. A side gets only the `Cell`, which says no more than whether the call is in a layer.
struct Trial : Cell {
  Setting setting;
};

// The names that `compare` uses, in the order of the enumerations.
inline const std::string kSettingNames[] = {
    "layer", "alone", "block", "block-in-turn", "block-in-bands",
    "in-step", "late-3ms", "late-30ms", "beside-kernels", "beside-upload", "beside-download", "abort"};
inline const std::string kPatternNames[] = {
    "fused", "plain", "fp8-static", "fp8-token", "fp8-group", "fp8-group-packed", "nvfp4", "moe-finalize",
    "valid-rows", "shared-gate", "f32-weights", "f32-residual", "pre-norm", "multiplier", "layer-norm",
    "round-before-weight", "bias", "strides", "fp8-token-bounded", "fp8-group-columns", "fp8-group-power-of-two",
    "nvfp4-swizzled", "nvfp4-8x4", "mxfp8", "mxfp8-swizzled", "mxfp4", "mxfp4-swizzled", "int8-token",
    "all-gather", "reduce-scatter", "broadcast", "sharded-norm", "argmax", "hyper-connections"};
inline const std::string kPdlNames[] = {"off", "late", "early"};

struct Job {
  struct Entry {
    std::string name, library;
  };

  int ranks = 0;
  std::vector<Entry> sides;
  std::vector<Trial> cells;
  std::set<std::string> skipped;
  std::string dump_folder, inputs_file;

  explicit Job(std::istream& text) {
    const auto rest_of_line = [&] {
      std::string rest;
      std::getline(text, rest);
      return rest.erase(0, 1);
    };
    for (std::string item, name; text >> item;) {
      if (item == "ranks") text >> ranks;
      else if (item == "side") text >> name, sides.push_back({name, rest_of_line()});
      else if (item == "cell") cells.push_back(read_cell(text));
      else if (item == "skip") skipped.insert(rest_of_line());
      else if (item == "dump") dump_folder = rest_of_line();
      else if (item == "inputs") inputs_file = rest_of_line();
      else give_up("error");
    }
    REQUIRE((ranks != 2 && ranks != 4 && ranks != 8) || cells.empty());
  }

  // The key of one case, which is also the first columns of its row.
  std::string case_key(Trial const& cell, std::string const& side, std::string const& variant = "",
                       std::string const& pdl = "") const {
    return kSettingNames[(int)cell.setting] + "," + kPatternNames[(int)cell.pattern] + "," + std::to_string(ranks) +
           "," + std::to_string(cell.hidden) + "," + std::to_string(cell.tokens) + "," + side + "," + variant + "," +
           pdl;
  }

  // The key of a variant in all settings and at all token counts.
  static std::string variant_key(Cell const& cell, std::string const& side, Variant const& variant) {
    return kPatternNames[(int)cell.pattern] + "," + std::to_string(cell.hidden) + "," + side + "," + variant.name +
           "," + kPdlNames[(int)variant.pdl];
  }

 private:
  template <size_t Count>
  static int index_of(std::string const& name, std::string const (&names)[Count]) {
    const size_t index = std::find(names, names + Count, name) - names;
    REQUIRE(index == Count);
    return index;
  }

  static Trial read_cell(std::istream& text) {
    std::string setting, pattern;
    Trial cell{};
    REQUIRE(!(text >> setting >> pattern >> cell.hidden >> cell.tokens));
    cell.setting = Setting(index_of(setting, kSettingNames)), cell.pattern = Pattern(index_of(pattern, kPatternNames));
    cell.in_layer = cell.setting == Setting::Layer;
    return cell;
  }
};
