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
suite() {
    "$here/suite" --test-threads 48 --skip ::cpu "$@"
}
program() {
    "$here/program" --test-threads 2 --skip ::cpu "$@"
}

status=0
if [ $# -gt 0 ]; then
    suite "$@" || status=1
    program "$@" || status=1
    # The adapter's tests are marked as ignored wherever they are built without a GPU.
    [ "$1" = --ignored ] || "$here/adapter" --include-ignored "$@" || status=1
    exit $status
fi

# A turn mostly leaves the GPU idle, so three processes share it in time slices. Many more would
# exhaust the driver's contexts. One test counts the GPU's free memory, and so runs alone.
alone=gpu_memory_is_given_back
suite $alone || status=1
suite --exact $(suite gpu --list | sed -n 's/^\(fusions::.*\): test$/\1/p') &
first=$!
suite gpu --skip fusions:: --skip $alone &
second=$!
program gpu || status=1
"$here/adapter" --include-ignored || status=1
wait $first || status=1
wait $second || status=1
exit $status
