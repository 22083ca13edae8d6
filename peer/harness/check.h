// Whether a call gave the right result.
#pragma once
#include "side.h"

// Compares every rank's outputs with what follows from the inputs that are in memory now, which in
// a layer the GEMMs wrote. `calls` has each rank's last call.
bool outputs_are_right(std::vector<Call> const& calls, bool rounds_addends = false);

// Writes an FP8 call's outputs to PREFIX.residual, PREFIX.values and PREFIX.scales.
void dump_outputs(Call const& call, std::string const& prefix);
