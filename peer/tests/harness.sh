#!/usr/bin/env bash
# Stands in for the harness: it takes the same job, and prints made-up times for two variants a side.
# A case whose key matches $FAIL hangs, one that matches $WRONG is quick and wrong.
sides=() cells=() skipped=()
while read -r item rest; do
    case $item in
        ranks) ranks=$rest ;;
        side) sides+=("${rest%% *}") ;;
        cell) cells+=("$rest") ;;
        skip) skipped+=("$rest") ;;
    esac
done
declare -A us=([allfuse]=4 [tuned]=2 [baseline]=6 [sglang]=3 [flashinfer]=8 [nccl]=16 [flag-floor]=1)
us+=([host]=12 [host-tuned]=8 [flagged]=10 [llama]=3 [link-write]=800 [link-read]=1000 [link-both]=600 [sm80]=5 [sm90]=4)
us+=([host-raw]=15 [host-int8]=6 [nccl-plain]=9 [nccl-window]=6)

begin() {
    key=$setting,$pattern,$ranks,$hidden,$tokens,$side,$1,$2
    if [[ -n $FAIL && $key =~ $FAIL ]]; then
        echo "$key,0,0,hang,Made-up <GPU>"
        exit 3
    fi
}

read -r setting pattern hidden tokens <<<"${cells[0]}"
for side in "${sides[@]}"; do begin set-up ""; done
for cell in "${cells[@]}"; do
    read -r setting pattern hidden tokens <<<"$cell"
    for side in "${sides[@]}"; do
        [[ $side == llama && $ranks != 2 || $side == link-* && $tokens -lt 2048 ]] && continue
        [[ $side == nccl && $setting == abort ]] && continue
        for extra in 1 0; do
            for skip in "${skipped[@]}"; do
                [[ $skip == "$pattern,$hidden,$side,v$extra,off" ]] && continue 2
                [[ $skip == "$setting,$pattern,$ranks,$hidden,$tokens,$side,v$extra,off" ]] && continue 2
            done
            begin "v$extra" off
            time=$((us[$side] + extra)) status=ok
            [[ $side == sglang || $side == llama ]] && time=$((time * tokens))
            [[ $side == host* && $tokens == 2048 ]] && time=$((time * 200))
            [[ $pattern =~ moe-|valid-rows|shared-gate || $pattern,$ranks,$tokens == layer-norm,8,4 ]] && time=$((time * 2))
            [[ $pattern == sharded-norm ]] && time=$((time - 1))
            [[ $side == nccl-plain && $pattern,$ranks,$hidden,$tokens == broadcast,2,4096,64 ]] && time=3
            [[ $side == sm80 && $ranks,$hidden,$tokens == 8,7168,16 ]] && time=$((time * 2))
            [[ $setting == late-3ms ]] && time=$((time + 6))
            [[ $setting,$side == beside-upload,host ]] && time=$((time * 2))
            [[ $setting == abort ]] && time=$((time * 1000))
            [[ -n $WRONG && $key =~ $WRONG ]] && time=0.1 status=wrong
            echo "$key,$time,0.1,$status,Made-up <GPU>"
        done
    done
done
