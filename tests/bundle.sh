#!/bin/sh
# The entry point of the folder that `cargo xtask bundle` makes.
#
#   run [FILTER...]            the GPU tests, or those whose names contain a FILTER
#   run --ignored ten_million  the soak, which takes a minute
#   run bench [FILTER]         a few samples of each criterion bench
#   run memcheck [FILTER...]   every kernel on one rank, or those tests, under compute-sanitizer
#
# `racecheck`, `synccheck` and `initcheck` work like `memcheck`. The sanitizer may run kernels one
# at a time, and then a test of several ranks ends in a timeout fault.
here=$(cd "$(dirname "$0")" && pwd)
export CUDA_DEVICE_MAX_CONNECTIONS=32 ALLFUSE_PROGRAM="$here/allfuse"

case ${1:-} in
bench)
    shift
    export ALLFUSE_BENCH_QUICK=1 CRITERION_HOME="${CRITERION_HOME:-$here/criterion}"
    exec "$here/speed" --bench --discard-baseline "$@"
    ;;
memcheck | racecheck | synccheck | initcheck)
    tool=$1
    shift
    # Set-up tries transports that the driver may refuse, which is no error of ours.
    exec compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 \
        "$here/suite" --test-threads 1 --skip ::cpu "${@:-bare_tensors_on_one_rank}"
    ;;
esac

# A process's tests take turns on the GPU, and compile their kernels meanwhile. Tensors that malloc
# gave back to the system would be faulted in again within each turn.
export MALLOC_MMAP_THRESHOLD_=33000000 MALLOC_TRIM_THRESHOLD_=4000000000 CUDA_CACHE_MAXSIZE=4000000000
tests() {
    binary=$1
    shift
    "$here/$binary" --test-threads 48 --skip ::cpu "$@"
}

if [ $# -gt 0 ]; then
    tests suite "$@"
    status=$?
    tests program "$@" && exit $status
    exit 1
fi

# A turn mostly leaves the GPU idle, so the modules run as processes that the driver gives time
# slices. The first two tests run alone: one counts the GPU's free memory, and the other leaves the
# commonest kernels in the driver's cache.
status=0 jobs= others=
alone='gpu_memory_is_given_back aliasing::'
tests suite $alone || status=1
names=$(tests suite gpu --list $(printf -- '--skip %s ' $alone) | sed -n 's/: test$//p')
for modules in 'fusions' 'collectives' 'busy|faults|lifecycle|lifetime'; do
    tests suite --exact $(echo "$names" | grep -E "^($modules)::") &
    jobs="$jobs $!" others="$others|$modules"
done
tests suite --exact $(echo "$names" | grep -vE "^($others)::") &
jobs="$jobs $!"
tests program gpu || status=1
for job in $jobs; do wait "$job" || status=1; done
exit $status
