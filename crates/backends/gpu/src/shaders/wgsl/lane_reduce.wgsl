// Combines the values of a row's lanes, and gives the total to each. The lanes lie LANE_STRIDE
// apart in their workgroup.

var<workgroup> TOTAL_parts: array<ELEMENT, THREADS>;

fn TOTAL_by_tree(thread: u32, own: ELEMENT) -> ELEMENT {
    if LANES == 1u {
        return own;
    }
    let lane = lane_of(thread);
    TOTAL_parts[thread] = own;
    for (var reach = LANES / 2u; reach > 0u; reach /= 2u) {
        workgroupBarrier();
        if lane < reach {
            let a = TOTAL_parts[thread];
            let b = TOTAL_parts[thread + reach * LANE_STRIDE];
            TOTAL_parts[thread] = COMBINED;
        }
    }
    workgroupBarrier();
    let all_lanes = TOTAL_parts[thread - lane * LANE_STRIDE];
    workgroupBarrier();
    return all_lanes;
}
