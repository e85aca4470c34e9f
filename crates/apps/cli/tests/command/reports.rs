//! `schwann inspect`, `bench` and `profile`.

use serde_json::{Value, json};

use crate::shell::Shell;

fn sum(rows: &Value, field: &str) -> f64 {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].as_f64().unwrap())
        .sum()
}

#[test]
fn inspect_shows_the_interface_and_on_request_the_graph() {
    let shell = Shell::new();
    assert!(
        shell
            .succeeds("inspect model.onnx")
            .contains("image: float32[batch, 1, 8, 8]")
    );
    assert!(
        shell
            .succeeds("inspect model.onnx --graph")
            .contains("return")
    );
    let report = shell.json("inspect model.onnx --threads 3");
    assert_eq!((&report["threads"], report.get("graph")), (&json!(3), None));
    assert!(shell.json("inspect model.onnx --graph")["graph"].is_string());
}

#[test]
fn bench_states_its_conditions() {
    let shell = Shell::new();
    let report = shell.json("bench model.onnx --input inputs.npz --runs 7 --threads 1");
    assert_eq!(
        report["inputs"],
        json!([{"name": "image", "dtype": "float32", "shape": [10, 1, 8, 8]}])
    );
    let result = &report["results"][0];
    assert_eq!(
        [
            &result["runs"],
            &result["threads"],
            &report["sample_inputs"]
        ],
        [&json!(7), &json!(1), &json!(false)]
    );

    let text = shell.succeeds("bench model.onnx --dim batch=3 --seconds 0.01");
    assert!(
        [
            "float32[3, 1, 8, 8]",
            "random samples",
            "compile",
            "warm-up"
        ]
        .iter()
        .all(|part| text.contains(part))
    );
}

#[test]
fn profile_accounts_for_the_whole_run() {
    let shell = Shell::new();
    let report = &shell.json("profile model.onnx --input inputs.npz --runs 2")["sections"][0];
    assert_eq!(report["runs"], 2);
    for rows in [&report["steps"], &report["kernels"]] {
        assert!((sum(rows, "share_of_run") - 1.0).abs() < 1e-9);
        assert_eq!(Some(sum(rows, "flops")), report["total"]["flops"].as_f64());
    }
    let text = shell.succeeds("profile model.onnx");
    assert!(
        ["GFLOP/s", "total", "random samples"]
            .iter()
            .all(|part| text.contains(part))
    );
}
