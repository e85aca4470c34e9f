//! What runs where.

use schwann_ir::{DType, Datum, Sizes, Tensor};
use schwann_plan::{Location, Statement};
use schwann_runtime::{Mirror, RunControl};

use crate::contexts;
use crate::harness::{Case, Sample};

/// Checks a graph of one square `x`, and gives the device of each segment.
fn locations(body: &str) -> Vec<Location> {
    let x = Case::new(0).random(DType::F32, &[20_i64.into(), 20_i64.into()]);
    let sample = Sample::parse(&format!("fn(x: float32[n, n]) {{ {body} }}"), vec![x]);
    sample.check(body);
    let executable = sample.executable(contexts::best(1));
    let segments = executable
        .plan()
        .program
        .statements
        .iter()
        .map(|statement| match statement {
            Statement::Segment(segment) => segment.location,
            Statement::Dynamic { .. } => Location::Host,
        });
    segments.collect()
}

#[test]
fn what_has_shaders_is_one_partition() {
    assert_eq!(
        locations("a = tanh(x) y = softmax(a) return y = y"),
        [Location::Device]
    );
}

#[test]
fn operators_without_shaders_share_a_partition_where_they_can() {
    let body = "a = matmul(x, x) b = atan(a) c = matmul(b, x)
        d = matmul(a, x) e = atan(d) f = matmul(e, x)
        y = add(c, f) return y = y, a = a";
    assert_eq!(
        locations(body),
        [Location::Device, Location::Host, Location::Device]
    );
}

#[test]
fn a_little_arithmetic_is_not_worth_a_transfer() {
    assert_eq!(
        locations("a = neg(x) b = atan(a) c = abs(b) d = atan(c) y = matmul(d, x) return y = y"),
        [Location::Host, Location::Device]
    );
    assert_eq!(
        locations("a = matmul(x, x) b = atan(a) y = abs(b) return y = y"),
        [Location::Device, Location::Host]
    );
}

#[test]
fn a_value_crosses_a_dynamic_operator_on_the_device() {
    let body = "a = matmul(x, x) sums = reduce(a, reduction=sum, axes=[1]) flat = reshape(sums, shape=[n])
        squares = mul(flat, flat) is_negative = less(flat, squares) places = nonzero(is_negative, count=found)
        rows = gather(a, places, axis=0) y = matmul(rows, a) return y = y";
    assert_eq!(
        locations(body),
        [Location::Device, Location::Host, Location::Device]
    );
}

#[test]
fn chains_before_and_after_a_reduction_share_its_kernel() {
    let text = "fn(x: float32[n, 50]) {
        a = mul(x, x) b = reduce(a, reduction=sum, axes=[1]) y = sqrt(b) return y = y
    }";
    let x = Case::new(0).random(DType::F32, &[3_i64.into(), 50_i64.into()]);
    assert_eq!(
        Sample::parse(text, vec![x]).check("norm"),
        ["reduce_sum(mul)+sqrt"]
    );
}

#[test]
fn state_stays_on_the_device_until_it_is_fetched() {
    let text = "fn(at: int64[1], new: float32[1], kept: float32[4]) {
        next = scatter(kept, at, new, axis=0, update=add)
        total = reduce(next, reduction=sum, axes=[0])
        return total = total, kept = next
    }";
    let executable = Sample::parse(text, Vec::new()).executable(contexts::best(1));
    let mut host = bytemuck::cast::<_, [u8; 16]>([0.0_f32, 0.0, 0.0, 5.0]);
    let mut mirror = Mirror::default();
    let add_one = |host: &mut [u8], mirror: &mut Mirror| {
        let inputs = [
            Tensor::new(&[1], vec![0_i64]),
            Tensor::new(&[1], vec![1.0_f32]),
        ]
        .map(|own| Datum::Tensor(own.unwrap()));
        let control = RunControl {
            state: &mut [host],
            mirrors: &mut [mirror],
            ..RunControl::default()
        };
        executable
            .run_with(&inputs, &Sizes::default(), control)
            .unwrap()[0]
            .tensor()
            .unwrap()
            .floats()[0]
    };
    assert_eq!(
        [
            add_one(&mut host, &mut mirror),
            add_one(&mut host, &mut mirror)
        ],
        [6.0, 7.0]
    );
    assert_eq!(bytemuck::cast::<_, [f32; 4]>(host), [0.0, 0.0, 0.0, 5.0]);
    mirror.copy_within(&mut host, &[[0, 4], [4, 8]], 4).unwrap();
    mirror.fetch(&mut host).unwrap();
    assert_eq!(bytemuck::cast::<_, [f32; 4]>(host), [2.0, 2.0, 2.0, 5.0]);
    host.fill(0);
    mirror.outdate();
    assert_eq!(add_one(&mut host, &mut mirror), 1.0);
}
