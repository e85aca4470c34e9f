//! What all commands share: usage errors, help and the standard streams.

use crate::shell::Shell;

#[test]
fn wrong_usage_exits_with_two() {
    let shell = Shell::new();
    let cases = [
        ("run", "<MODEL>"),
        ("run model.onnx --target avx2", "--target"),
        ("run model.onnx --input image.npy", "NAME=image.npy"),
        ("run model.onnx --input inputs.npz -o out.npy", ".npz"),
        ("run model.onnx --input inputs.npz -o out.json", ".npz"),
        (
            "run model.onnx --input inputs.npz -o ./inputs.npz",
            "also an input",
        ),
        ("calc config.json --batch-size 1,0", "a whole number from 1"),
        ("chat model.onnx --dim batch=1", "has no `--dim`"),
        ("compile model.onnx --target sse", "avx512"),
        ("compile model.onnx --json", "--json"),
        ("inspect model.onnx --threads 0", "0 threads"),
        ("inspect model.onnx --dim batch", "NAME=SIZE"),
        ("inspect model.onnx --dim batch=4..1", "ascend"),
        ("inspect model.onnx --dim rows=4", "`batch`"),
        ("inspect model.onnx --dim batch=1 --dim batch=2", "twice"),
        (
            "bench model.onnx --runs 3 --seconds 1",
            "cannot be used with",
        ),
        ("bench model.onnx --seconds nan", "positive"),
        ("profile model.onnx --runs 0", "--runs"),
        (
            "profile model.onnx --prompt-tokens 99999999999999",
            "--prompt-tokens",
        ),
    ];
    for (line, cause) in cases.iter() {
        shell.refuses(line, cause);
    }
    let status = shell
        .command("inspect model.onnx")
        .env("SCHWANN_ISA", "sse")
        .output()
        .unwrap()
        .status;
    assert_eq!(status.code(), Some(2));
}

#[test]
fn help_has_examples() {
    let shell = Shell::new();
    for command in [
        "", "compile", "run", "embed", "classify", "rerank", "generate", "chat", "inspect",
        "bench", "profile",
    ] {
        assert!(
            shell
                .succeeds(&format!("{command} --help"))
                .contains("Examples:")
        );
    }
    assert_eq!(
        shell.succeeds("--version"),
        format!("schwann {}\n", schwann::VERSION)
    );
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let shell = Shell::new();
    for (line, code) in [
        ("--help", 0),
        ("inspect model.onnx", 0),
        ("compile model.onnx", 0),
        ("run model.onnx", 1),
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let status = shell
            .command(line)
            .stdout(closed.try_clone().unwrap())
            .stderr(closed)
            .status()
            .unwrap();
        assert_eq!(status.code(), Some(code), "{line}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_a_failure() {
    let full = std::fs::File::options()
        .write(true)
        .open("/dev/full")
        .unwrap();
    let output = Shell::new()
        .command("inspect model.onnx")
        .stdout(full)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        output
            .stderr
            .starts_with(b"error: cannot write to standard output")
    );
}
