// Combines the splits of the keys, for one element of the result.
fn work_on(i: u32) {
    let row = i / value_dim();
    var whole = Partial(0.0, 0.0, LOWEST);
    for (var split = 0u; split < splits(); split++) {
        whole.top = max(whole.top, partials(row, split, value_dim() + 1u));
    }
    for (var split = 0u; split < splits(); split++) {
        let weight = exp_nonpositive(partials(row, split, value_dim() + 1u) - whole.top);
        whole.sum += weight * partials(row, split, i % value_dim());
        whole.total += weight * partials(row, split, value_dim());
    }
    put(i, normalized(whole));
}
