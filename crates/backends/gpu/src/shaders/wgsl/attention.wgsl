// A workgroup takes QUERIES queries of one sequence through one of the `splits()` splits of their
// keys, THREADS keys at a time, with an online softmax. A thread scores one key, and then sums
// COLUMNS columns of the values. A vector holds four queries.
//
// GROUP heads share their keys and values, so their queries share a workgroup. A slot is one query
// of such a group, and the slots go through the heads of each row in turn.

const QUERIES = 4u * QUADS;
const TILE_K = 16u;
// The maximum of THREADS scores is taken in two rounds of this many.
const FAN_IN = 8u;

var<workgroup> query_tile: array<vec4f, TILE_K * QUADS>;
var<workgroup> key_tile: array<f32, THREADS * (TILE_K + 1u)>;
var<workgroup> places: array<vec2u, THREADS>;
var<workgroup> weights: array<vec4f, THREADS * QUADS>;
var<workgroup> tops: array<vec4f, FAN_IN * QUADS>;

fn first_slot(sequence: u32) -> u32 { return min(query_offset(sequence), queries()) * GROUP; }

// This leaves enough tiles for each sequence, and can be searched.
fn first_tile(sequence: u32) -> u32 { return first_slot(sequence) / QUERIES + sequence; }

fn query_in(head: u32, slot: u32, d: u32) -> f32 { return query(head + slot % GROUP, slot / GROUP, d); }

fn sequence_of(tile: u32) -> u32 {
    var bounds = vec2(0u, sequences());
    while bounds.y - bounds.x > 1u {
        let middle = (bounds.x + bounds.y) / 2u;
        bounds = select(vec2(bounds.x, middle), vec2(middle, bounds.y), first_tile(middle) <= tile);
    }
    return bounds.x;
}

fn exp_nonpositive4(x: vec4f) -> vec4f { return vec4(exp_nonpositive(x.x), exp_nonpositive(x.y), exp_nonpositive(x.z), exp_nonpositive(x.w)); }

// The dot products of this thread's key with the queries from `slots.x` up to `slots.y`.
fn products(head: u32, slots: vec2u, thread: u32) -> array<vec4f, QUADS> {
    var sums = array<vec4f, QUADS>();
    for (var first = 0u; first < head_dim(); first += TILE_K) {
        // Adjacent threads read along the head dimension.
        let d = min(first + thread % TILE_K, head_dim() - 1u);
        let exists = first + thread % TILE_K < head_dim();
        workgroupBarrier();
        for (var j = thread / TILE_K; j < THREADS; j += THREADS / TILE_K) {
            key_tile[j * (TILE_K + 1u) + thread % TILE_K] = select(0.0, key(head, places[j].x, places[j].y, d), exists);
        }
        for (var quad = thread / TILE_K; quad < QUADS; quad += THREADS / TILE_K) {
            let slot = min(slots.x + 4u * quad + vec4(0u, 1u, 2u, 3u), vec4(slots.y - 1u));
            let four = vec4(query_in(head, slot.x, d), query_in(head, slot.y, d), query_in(head, slot.z, d), query_in(head, slot.w, d));
            query_tile[thread % TILE_K * QUADS + quad] = select(vec4f(), four, exists);
        }
        workgroupBarrier();
        for (var along = 0u; along < TILE_K; along++) {
            let own = key_tile[thread * (TILE_K + 1u) + along];
            for (var quad = 0u; quad < QUADS; quad++) {
                sums[quad] += query_tile[along * QUADS + quad] * own;
            }
        }
    }
    return sums;
}

// The score of key `j` of a sequence with `count` keys, for the query in `row`, which is `behind`
// places before the sequence's last query.
fn score(head: u32, row: u32, behind: u32, first_key: u32, j: u32, count: u32, product: f32) -> f32 {
    let added = bias(head, row, min(first_key + j, keys() - 1u));
    let biased = select(product * scale() + added, added, MASKING && added < -1e30);
    return select(-infinity(), biased, j + select(0u, behind, CAUSAL) < count);
}

fn work(group: u32, thread: u32) {
    check_tables(group, thread);
    let tile = group % tiles();
    let split = group / tiles() % splits();
    let first_column = group / tiles() / splits() % parts() * COLUMNS * THREADS + thread;
    let head = group / tiles() / splits() / parts() * GROUP;
    let sequence = sequence_of(tile);
    let start = first_slot(sequence) + (tile - first_tile(sequence)) * QUERIES;
    if start >= first_slot(sequence + 1u) {
        return;
    }
    let slots = vec2(start, min(start + QUERIES, first_slot(sequence + 1u)));
    let last_row = first_slot(sequence + 1u) / GROUP - 1u;
    let count = min(key_offset(sequence + 1u) - key_offset(sequence), keys());
    let unseen = select(0u, last_row - (slots.y - 1u) / GROUP, CAUSAL);
    let seen = count - min(unseen, count);
    let split_len = (seen + splits() * THREADS - 1u) / (splits() * THREADS) * THREADS;

    var top: array<vec4f, QUADS>;
    var totals: array<vec4f, QUADS>;
    var sums: array<array<vec4f, QUADS>, COLUMNS>;
    for (var quad = 0u; quad < QUADS; quad++) {
        top[quad] = vec4(LOWEST);
    }
    for (var first = split * split_len; first < min((split + 1u) * split_len, seen); first += THREADS) {
        let taken = min(THREADS, seen - first);
        places[thread] = place_of(sequence, min(first + thread, seen - 1u));
        var scores = products(head, slots, thread);
        for (var quad = 0u; quad < QUADS; quad++) {
            for (var i = 0u; i < 4u; i++) {
                let slot = min(slots.x + 4u * quad + i, slots.y - 1u);
                let row = slot / GROUP;
                scores[quad][i] = score(head + slot % GROUP, row, last_row - row, first_key(sequence), first + thread, count, scores[quad][i]);
            }
            weights[thread * QUADS + quad] = scores[quad];
        }
        workgroupBarrier();
        if thread < FAN_IN * QUADS {
            var highest = weights[thread];
            for (var j = 1u; j < FAN_IN; j++) {
                highest = max(highest, weights[j * FAN_IN * QUADS + thread]);
            }
            tops[thread] = highest;
        }
        workgroupBarrier();
        for (var quad = 0u; quad < QUADS; quad++) {
            var highest = top[quad];
            for (var j = 0u; j < FAN_IN; j++) {
                highest = max(highest, tops[j * QUADS + quad]);
            }
            let kept = exp_nonpositive4(top[quad] - highest);
            top[quad] = highest;
            weights[thread * QUADS + quad] = exp_nonpositive4(scores[quad] - top[quad]);
            totals[quad] *= kept;
            for (var column = 0u; column < COLUMNS; column++) {
                sums[column][quad] *= kept;
            }
        }
        workgroupBarrier();
        for (var j = 0u; j < taken; j++) {
            for (var column = 0u; column < COLUMNS; column++) {
                let own = value(head, places[j].x, places[j].y, min(first_column + column * THREADS, value_dim() - 1u));
                for (var quad = 0u; quad < QUADS; quad++) {
                    sums[column][quad] += weights[j * QUADS + quad] * own;
                }
            }
            for (var quad = 0u; quad < QUADS; quad++) {
                totals[quad] += weights[j * QUADS + quad];
            }
        }
        workgroupBarrier();
    }

    for (var column = 0u; column < COLUMNS; column++) {
        for (var i = 0u; i < QUERIES; i++) {
            let slot = slots.x + i;
            if slot < slots.y && first_column + column * THREADS < value_dim() {
                let own = Partial(sums[column][i / 4u][i % 4u], totals[i / 4u][i % 4u], top[i / 4u][i % 4u]);
                put_partial(head + slot % GROUP, slot / GROUP, split, first_column + column * THREADS, own);
            }
        }
    }
}
