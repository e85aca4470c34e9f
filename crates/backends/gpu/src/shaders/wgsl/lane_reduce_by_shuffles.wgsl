
// The same for subgroups of a known size, whose threads exchange values without a barrier.
fn TOTAL_by_shuffles(thread: u32, own: ELEMENT) -> ELEMENT {
    if LANE_STRIDE != 1u {
        return TOTAL_by_tree(thread, own);
    }
    var a = own;
    for (var round = 0u; round < countTrailingZeros(min(LANES, SUBGROUP)); round++) {
        let b = subgroupShuffleXor(a, 1u << round);
        a = COMBINED;
    }
    if LANES > SUBGROUP {
        if thread % SUBGROUP == 0u {
            TOTAL_parts[thread / SUBGROUP] = a;
        }
        workgroupBarrier();
        let first = (thread - lane_of(thread)) / SUBGROUP;
        a = TOTAL_parts[first];
        for (var part = 1u; part < LANES / SUBGROUP; part++) {
            let b = TOTAL_parts[first + part];
            a = COMBINED;
        }
        workgroupBarrier();
    }
    return a;
}
