//! `schwann run`.

use crate::shell::Shell;

fn npy(descr: &str, shape: &str, data_bytes: usize) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape})}}\n");
    [
        b"\x93NUMPY\x01\x00",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        &vec![0; data_bytes],
    ]
    .concat()
}

#[test]
fn prints_the_digits() {
    let printed = Shell::new().succeeds("run model.onnx --input inputs.npz");
    assert!(printed.starts_with(
        "digit: int64[10]\n[0 1 2 3 4 5 6 7 8 9]\n\nprobabilities: float32[10, 10]\n[["
    ));
    assert!(!printed.contains("..."));
}

#[test]
fn abbreviates_large_outputs() {
    let shell = Shell::new();
    shell.write("many.npy", npy("<f4", "300, 1, 8, 8", 300 * 256));
    let printed = shell.succeeds("run model.onnx --input image=many.npy");
    assert!(
        printed.contains("float32[300, 10]")
            && printed.contains("...")
            && printed.lines().count() < 15
    );
}

#[test]
fn a_failed_run_leaves_the_output_file_whole() {
    let shell = Shell::new();
    assert_eq!(
        shell.succeeds("run model.onnx --input inputs.npz -o out.npz"),
        ""
    );
    let written = shell.read("out.npz");
    shell.fails("run model.onnx -o out.npz", "input `image` is missing");
    assert_eq!(shell.read("out.npz"), written);
}

#[test]
fn unsuitable_inputs_are_named() {
    let shell = Shell::new();
    let cases = [
        (npy("<f8", "1, 1, 8, 8", 512), "`image` is float64"),
        (npy("<f4", "8, 8", 256), "shape [8, 8]"),
        (npy("<f4", "1, 1, 8, 8", 255), "cut short"),
        (npy("<f4", "1, 1, 8, 8", 257), "more data"),
        (npy("<f4", "1000000000000, 1, 8, 8", 0), "cut short"),
        (
            npy("<f4", "1000000000000, 1000000000000, 8, 8", 0),
            "impossibly large",
        ),
        (
            npy("<f4", "0, 1000000000000, 1000000000000", 0),
            "impossibly large",
        ),
        (npy("<f4", &"1,".repeat(33), 4), "33 axes"),
        (npy("<c8", "1, 1, 8, 8", 512), "<c8"),
        (npy("<f4", &"[".repeat(100), 0), "header is damaged"),
        (npy("|O", "1,", 8), "pickled"),
        (b"1,2,3\n".to_vec(), "not a whole .npy file"),
        (Vec::new(), "not a whole .npy file"),
    ];
    for (contents, cause) in cases {
        shell.write("bad.npy", contents);
        shell.fails("run model.onnx --input image=bad.npy", cause);
    }
    shell.write("good.npy", npy("<f4", "1, 1, 8, 8", 256));
    shell.fails(
        "run model.onnx --input picture=good.npy",
        "no input `picture`",
    );
    shell.fails(
        "run model.onnx --input image=good.npy --input inputs.npz",
        "given twice",
    );
    shell.fails(
        "run model.onnx --input image=absent.npy",
        "cannot read `absent.npy`",
    );
    shell.write("cut.npz", &shell.read("inputs.npz")[..100]);
    shell.fails("run model.onnx --input cut.npz", "not a whole .npz file");
}

#[test]
fn a_path_may_hold_an_equals_sign() {
    let shell = Shell::new();
    shell.write("seed=1.npz", shell.read("inputs.npz"));
    shell.succeeds("run model.onnx --input seed=1.npz");
}
