//! Segments, regions, faults and concurrent runs.

use schwann_ir::{Datum, Sizes, Tensor};
use schwann_runtime::RunControl;

use crate::contexts;
use crate::harness::Sample;

fn floats(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec()).unwrap()
}

#[test]
fn sizes_that_depend_on_data_start_a_new_segment() {
    let text = "fn(x: float32[n]) {
        squares = mul(x, x)
        is_small = less(squares, x)
        places = nonzero(is_small, count=found)
        picked = gather(squares, places, axis=0)
        counted = iota(len=found)
        all = concat(picked, squares, axis=0)
        return all = all, counted = counted
    }";
    for x in [&[0.5, 2.0, 0.25][..], &[3.0], &[]] {
        assert!(
            Sample::parse(text, vec![floats(x)])
                .check("nonzero")
                .contains(&"gather".into())
        );
    }
}

#[test]
fn only_the_chosen_branch_runs() {
    let text = "fn(flag: bool[], x: float32[n], i: int64[]) {
        y = if(flag, x, i, results=[float32[m]],
            if_true=fn(x: float32[n], i: int64[]) { twice = concat(x, x, axis=0) return y = twice },
            if_false=fn(x: float32[n], i: int64[]) { one = gather(x, i, axis=0) y = reshape(one, shape=[1]) return y = y })
        z = exp(y)
        return z = z
    }";
    for (flag, index, succeeds) in [(true, 9_i64, true), (false, 1, true), (false, 9, false)] {
        let inputs = vec![
            Tensor::new(&[], vec![flag]).unwrap(),
            floats(&[1.0, 2.0]),
            Tensor::new(&[], vec![index]).unwrap(),
        ];
        let sample = Sample::parse(text, inputs);
        sample.check("if");
        assert_eq!(
            sample
                .executable(contexts::best(1))
                .run(&sample.inputs, &sample.sizes)
                .is_ok(),
            succeeds
        );
    }
}

#[test]
fn loops_carry_values_that_change_size() {
    let text = "fn(rounds: int64[], x: float32[n]) {
        yes = const(value=bool[] [1])
        empty = sequence_construct(ty=sequence float32[1])
        grown, history = loop(rounds, yes, x, empty, x, results=[float32[m], sequence float32[1]],
            body=fn(round: int64[], so_far: float32[k], history: sequence float32[1], x: float32[n]) {
                yes = const(value=bool[] [1])
                joined = concat(so_far, x, axis=0)
                next = tanh(joined)
                longer = sequence_append(history, next)
                return go = yes, next = next, history = longer
            })
        count = sequence_length(history)
        return grown = grown, count = count, history = history
    }";
    for rounds in [0_i64, 1, 20] {
        let kernels = Sample::parse(
            text,
            vec![
                Tensor::new(&[], vec![rounds]).unwrap(),
                floats(&[1.0, -2.0]),
            ],
        )
        .check("loop");
        assert!(kernels.contains(&"tanh".into()));
    }
}

#[test]
fn a_fault_names_its_node_and_leaves_the_model_usable() {
    let text = r#"fn(a: int64[n], b: int64[n]) { y = div(a, b) @ "the division" return y = y }"#;
    let ints = |last: i64| Tensor::new(&[200_000], (1..200_000).chain([last]).collect()).unwrap();
    let bad = Sample::parse(text, vec![ints(1), ints(0)]);
    let good = Sample::parse(text, vec![ints(i64::MIN), ints(-1)]);
    let executable = bad.executable(contexts::best(4));
    let error = executable.run(&bad.inputs, &bad.sizes).unwrap_err();
    assert_eq!(
        error.to_string(),
        "at node `the division`: an integer is divided by zero"
    );
    let outputs = executable.run(&good.inputs, &good.sizes).unwrap();
    assert_eq!(
        outputs[0].tensor().unwrap().ints().last(),
        Some(&i64::MIN.into())
    );
}

#[test]
fn an_impossible_size_is_an_error() {
    for shape in ["n, 1000000000000", "n, n, 100000000000000"] {
        let text = format!(
            "fn(x: float32[n]) {{ one = const(value=float32[] [1.0]) y = broadcast(one, shape=[{shape}]) return y = y }}"
        );
        let sample = Sample::parse(&text, vec![floats(&[0.0; 1000])]);
        let error = sample
            .executable(contexts::best(1))
            .run(&sample.inputs, &sample.sizes)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("cannot allocate") || error.contains("absurdly large"),
            "{error}"
        );
    }
}

#[test]
fn state_is_updated_in_place() {
    let text = "fn(at: int64[1], new: float32[1], kept: float32[3]) {
        next = scatter(kept, at, new, axis=0, update=replace)
        total = reduce(next, reduction=sum, axes=[0])
        return total = total, kept = next
    }";
    let executable = Sample::parse(text, Vec::new()).executable(contexts::best(2));
    let mut state = [0; 12];
    let totals = [(0, 1.0), (2, 10.0), (0, 100.0)].map(|(at, new)| {
        let inputs =
            [Tensor::new(&[1], vec![at as i64]).unwrap(), floats(&[new])].map(Datum::Tensor);
        let outputs = executable
            .run_with(
                &inputs,
                &Sizes::default(),
                RunControl {
                    state: &mut [&mut state],
                    ..RunControl::default()
                },
            )
            .unwrap();
        assert!(
            executable.run(&inputs, &Sizes::default()).is_err(),
            "the state must be lent"
        );
        outputs
            .iter()
            .flat_map(|output| output.tensor().unwrap().floats())
            .collect::<Vec<_>>()
    });
    assert_eq!(totals, [[1.0], [11.0], [110.0]]);
}

#[test]
fn threads_share_an_executable_and_the_pool() {
    let text = "fn(x: float32[n]) { a = exp(x) b = softmax(a) y = add(b, x) return y = y }";
    let executable = Sample::parse(text, Vec::new()).executable(contexts::best(3));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let executable = &executable;
            scope.spawn(move || {
                let sample =
                    Sample::parse(text, vec![floats(&vec![thread as f32; 60_000 + thread])]);
                let expected = sample
                    .executable(contexts::best(1))
                    .run(&sample.inputs, &sample.sizes);
                for _ in 0..50 {
                    assert_eq!(executable.run(&sample.inputs, &sample.sizes), expected);
                }
            });
        }
    });
}
