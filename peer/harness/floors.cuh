// What no all-reduce can beat: an empty kernel, an exchange of flags, a copy, its own tensors' traffic.
#pragma once
#include <flashinfer/utils.cuh>
#include <set>

#include "measure.cuh"

__global__ void empty(bool early) {
  cudaGridDependencySynchronize();
  if (early) cudaTriggerProgrammaticLaunchCompletion();
}

// Each round, every rank writes a counter to every rank and waits for all of theirs.
__global__ void ping(volatile unsigned* flags, int rank, int n, int rounds, bool early) {
  cudaGridDependencySynchronize();
  if (early) cudaTriggerProgrammaticLaunchCompletion();
  auto slot = [&](int to, int from) { return flags + (to * n + from) * 32; };
  unsigned epoch = *slot(rank, rank);
  for (int i = 0; i < rounds; i++) {
    __syncwarp((1u << n) - 1);
    *slot(threadIdx.x, rank) = ++epoch;
    while (*slot(rank, threadIdx.x) < epoch) {}
  }
}

__global__ void copy(uint4* __restrict__ to, const uint4* __restrict__ from) {
  size_t base = blockIdx.x * blockDim.x * 4ul + threadIdx.x;
  uint4 v[4];
  for (int i = 0; i < 4; i++) v[i] = __ldcg(from + base + i * blockDim.x);
  for (int i = 0; i < 4; i++) to[base + i * blockDim.x] = v[i];
}

// The traffic of a fused call that has no peers: two tensors are read and two written.
template <bool Streaming>
__global__ void read_two_write_two(uint4* tensors, size_t packs) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const size_t base = blockIdx.x * blockDim.x * 2ul + threadIdx.x;
  auto place = [&](int i) { return tensors + i / 2 * packs + min(base + i % 2 * blockDim.x, packs - 1); };
  uint4 v[4];
  for (int i = 0; i < 4; i++) v[i] = Streaming ? __ldcs(place(i)) : __ldcg(place(i));
  for (int i = 0; i < 4; i++) Streaming ? __stcs(place(4 + i), v[i]) : __stcg(place(4 + i), v[i]);
}

__global__ void mark_sm(int* seen) {
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  seen[sm] = 1;
  __nanosleep(2000);
}

static void floors() {
  int* seen = zeros<int>(N * 256);
  unsigned* flags = zeros<unsigned>(N * N * 32);
  std::vector<uint4*> bufs;
  for (int r = 0; r < N; r++) bufs.push_back((uint4*)filled(256 << 20, r + 1));
  CK(cudaDeviceSynchronize());

  Row probe;  // do graph replays stay inside their partitions?
  measure(probe, N, 2, [&](int r, int) { return launch(r, 2048, 512, 0, mark_sm, seen + r * 256); });
  std::vector<int> host(N * 256);
  std::set<int> distinct;
  CK(cudaMemcpy(host.data(), seen, host.size() * sizeof(int), cudaMemcpyDeviceToHost));
  fprintf(stderr, "%dx%d: SMs used/largest cluster per rank:", N, sms);
  for (int r = 0; r < N; r++) {
    int used = 0;
    for (int i = 0; i < 256; i++)
      if (host[r * 256 + i]) used++, distinct.insert(i);
    CK(cuCtxSetCurrent(ranks[r].ctx));
    fprintf(stderr, " %d/%d", used, flashinfer::GetMaxClusterSize((void*)empty, 128));
  }
  fprintf(stderr, "; %zu distinct SMs\n", distinct.size());

  auto run = [](Row row, int active, int calls, std::function<cudaError_t(int, int)> call) {
    measure(row, active, calls, call);
    row.print();
  };
  for (auto& pdl : kPdl) {
    bool on = pdl != "off", early = pdl == "early";
    run({"empty", "alone", pdl}, 1, 120, [&](int r, int) { return launch(r, 1, 32, on, empty, early); });
    for (int grid : {1, sms})
      run({"empty", "all", pdl}, N, 120, [&](int r, int) { return launch(r, grid, 512, on, empty, early); });
    run({"ping", "all", pdl}, N, 120,
        [&](int r, int) { return launch(r, 1, N, on, ping, flags, r, N, 1, early); });
  }
  run({"ping_x1000", "all", "off"}, N, 2,
      [&](int r, int) { return launch(r, 1, N, 0, ping, flags, r, N, 1000, false); });
  for (int mib : {8, 256})
    for (int active : {1, N})
      run({"copy_" + std::to_string(mib) + "MiB", active == 1 ? "alone" : "all", "off"}, active, 10,
          [&](int r, int) { return launch(r, mib * 64, 256, 0, copy, bufs[r] + (mib << 16), bufs[r]); });
}

// Like the timed calls, these alternate between two sets of tensors. The fastest row is the floor.
static void memory_floor(int hidden, int tokens) {
  const size_t packs = (size_t)hidden * tokens / 8;
  std::vector<uint4*> sets;
  for (int i = 0; i < 2 * N; i++) sets.push_back((uint4*)filled(4 * packs * 8, i + 1));
  CK(cudaDeviceSynchronize());
  for (auto kernel : {read_two_write_two<false>, read_two_write_two<true>})
    for (bool pdl : {false, true}) {
      Row row{"memory", "fused", pdl ? "early" : "off", 0, hidden, tokens};
      measure(row, N, 6, [&](int r, int i) {
        return launch(r, (packs + 511) / 512, 256, pdl, kernel, sets[2 * r + i % 2], packs);
      });
      row.print();
    }
  free_all();
}
