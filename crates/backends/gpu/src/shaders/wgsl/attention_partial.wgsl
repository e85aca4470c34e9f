const LOWEST = -3.4028234e38;

// One column of the attention over some of a query's keys: the weighted sum of the values, the total
// of the weights, and the score that weighs 1.
struct Partial { sum: f32, total: f32, top: f32 }

// The result, once `own` covers all keys.
fn normalized(own: Partial) -> f32 {
    let empty = select(0.0, nan(), EMPTY_IS_NAN && keys() > 0u);
    return select(own.sum / own.total, empty, own.total == 0.0 || is_nan(own.total));
}
