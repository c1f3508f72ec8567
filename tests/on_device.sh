#!/bin/bash
# Everything that needs a GPU, within ten minutes and with no network.
#
#   tests/on_device.sh LOGS [PART...] [-- OPTIONS OF benchmarks.gpu]
#
# The parts are tests, nodes, memcheck, racecheck and benchmark; by default all. Each writes LOGS/PART.log.
# The checks run at once, for CHECK_SECONDS at most, and then the benchmark has the machine for what is left of
# TOTAL_SECONDS. NODE_TESTS holds more arguments for tests/node_tests.py, and PYTEST_ADDOPTS for pytest.
set -u
: "${TOTAL_SECONDS:=560}" "${CHECK_SECONDS:=270}" "${NODE_TESTS:=}"
all=(tests nodes memcheck racecheck benchmark)

usage() {
    echo "usage: $0 LOGS [PART...] [-- OPTIONS OF benchmarks.gpu], with parts among: ${all[*]}" >&2
    exit 2
}

(($#)) && mkdir -p -- "$1" || usage
logs=$(realpath -- "$1")
shift
parts=()
while (($#)) && [[ $1 != -- ]]; do
    [[ " ${all[*]} " == *" $1 "* ]] || usage
    parts+=("$1")
    shift
done
(($#)) && shift
((${#parts[@]})) || parts=("${all[@]}")

cd "$(dirname "$0")/.." || exit
cores=$(nproc)
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# Without a device the tests would skip, and so pass.
python -c 'from workbench.backends.gpu.device import current_device; print(current_device().machine)' || exit

declare -A running
verdicts=()
failed=0

# start PART SECONDS COMMAND...: an interrupt at the limit lets pytest say what has failed so far.
start() {
    local part=$1 limit=$2 began=$SECONDS
    shift 2
    {
        timeout --signal INT --kill-after 5 "$limit" "$@"
        local status=$?
        echo "$part took $((SECONDS - began)) s of the $limit allowed"
        exit $status
    } >"$logs/$part.log" 2>&1 &
    running[$part]=$!
}

# finish LINES: wait for all that were started, and show the end of each log.
finish() {
    for part in "${!running[@]}"; do
        if wait "${running[$part]}"; then
            verdicts+=("$part passed")
        else
            verdicts+=("$part FAILED with status $?")
            failed=1
        fi
        echo "== $part"
        tail -n "$1" "$logs/$part.log" | cut -c -220
    done
    running=()
}

# The project's own options need the notebook libraries. Each process gets few threads, as there are many.
few=(env OMP_NUM_THREADS=2 OPENBLAS_NUM_THREADS=2)
pytest=(python -m pytest -o addopts=--import-mode=importlib -q --tb=short -rfEs tests/backends/gpu)
# CUDA's libraries probe with calls that fail on purpose, and Python reaches its first call late.
sanitizer=(compute-sanitizer --error-exitcode 1 --report-api-errors no --launch-timeout 300 --print-limit 20)

for part in "${parts[@]}"; do
    case $part in
    tests) start tests "$CHECK_SECONDS" "${few[@]}" "${pytest[@]}" -n $(((cores + 1) / 2)) ;;
    nodes)
        read -ra words <<<"$NODE_TESTS"
        start nodes "$CHECK_SECONDS" "${few[@]}" python tests/node_tests.py gpu "${words[@]}" --jobs $(((3 * cores + 3) / 4))
        ;;
    memcheck | racecheck)
        start "$part" "$CHECK_SECONDS" "${few[@]}" "${sanitizer[@]}" --tool "$part" "${pytest[@]}" -m sanitize
        ;;
    benchmark)
        # On its own, the benchmark exports while its workers start.
        ((${#parts[@]} > 1)) && start export "$CHECK_SECONDS" python -m benchmarks.gpu "$@" --export-only
        ;;
    esac
done
finish 8

if [[ " ${parts[*]} " == *" benchmark "* ]]; then
    left=$((TOTAL_SECONDS - SECONDS > 1 ? TOTAL_SECONDS - SECONDS : 1))
    start benchmark "$left" python -m benchmarks.gpu --seconds $((left > 80 ? left - 40 : left / 2)) "$@"
    finish 45
fi

printf '%s\n' "${verdicts[@]}"
echo "$SECONDS s in all; the logs are in $logs"
exit $failed
