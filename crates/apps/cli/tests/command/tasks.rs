//! `schwann embed`, `classify` and `rerank`: their answers are the library's, in each form of
//! output.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use schwann::{Input, Model, Options};
use serde_json::{Value, json};

use crate::answers::{EMBEDDER, Run, encoders, json_lines, shell};

fn model(name: &str, options: &Options) -> Model {
    schwann::compile(encoders().join(name), options).unwrap()
}

fn embeddings(options: &Options, texts: &[impl AsRef<str>]) -> Vec<f32> {
    model("bert", options)
        .embed(texts.iter().map(AsRef::as_ref))
        .unwrap()
        .to_vec()
        .unwrap()
}

fn floats(values: &[Value]) -> Vec<f32> {
    let flatten = |value: &Value| {
        value
            .as_array()
            .map_or_else(|| vec![value.as_f64().unwrap() as f32], |all| floats(all))
    };
    values.iter().flat_map(flatten).collect()
}

/// Its header and its values.
fn array(file: &[u8]) -> (&str, Vec<f32>) {
    let (header, data) = file[10..].split_at(u16::from_le_bytes([file[8], file[9]]).into());
    (
        str::from_utf8(header).unwrap(),
        data.as_chunks()
            .0
            .iter()
            .copied()
            .map(f32::from_le_bytes)
            .collect(),
    )
}

/// More than two batches.
fn many_texts() -> Vec<String> {
    const WORDS: [&str; 9] = ["the", "cat", "sat", "on", "a", "mat", "dog", "is", "not"];
    (0..600)
        .map(|index| {
            [index % 9, index / 9 % 9, index / 81]
                .map(|word| WORDS[word])
                .join(" ")
        })
        .collect()
}

#[test]
fn many_inputs_keep_their_order_on_any_number_of_threads() {
    let shell = shell();
    let texts = many_texts();
    shell.write("a.txt", texts.join("\n"));
    let expected = embeddings(&Options::new(), &texts);
    for threads in [1, 9] {
        let run = Run::of(&mut shell.command(&format!(
            "embed {EMBEDDER} a.txt --json --threads {threads}"
        )));
        assert_eq!(run.field("text"), texts);
        assert_eq!(floats(&run.succeeded().field("embedding")), expected);
    }
}

#[test]
fn a_failed_input_keeps_its_row_of_an_array() {
    let shell = shell();
    shell.write("a.csv", "id,text\n1,\n2,the cat\n\n3,\n4,a mat\n5,\n\n");
    let run = Run::of(&mut shell.command(&format!("embed {EMBEDDER} a.csv -o out.npy")));
    run.failed_with(&[
        "a.csv:2: ",
        "a.csv:5: ",
        "a.csv:7: ",
        "NaN in 3 rows",
        "no row for 1 blank line",
        "3 of 5",
    ]);

    let file = shell.read("out.npy");
    let expected = embeddings(&Options::new(), &["the cat", "a mat"]);
    let (header, values) = array(&file);
    let width = expected.len() / 2;
    assert!(
        header.contains(&format!("'shape': (5, {width}, )")),
        "{header}"
    );
    let rows: Vec<_> = values.chunks(width).collect();
    assert_eq!((rows.len(), [rows[1], rows[3]].concat()), (5, expected));
    assert!(
        [rows[0], rows[2], rows[4]]
            .concat()
            .iter()
            .all(|value| value.is_nan())
    );
    let sources = json_lines(&shell.read("out.sources.jsonl"));
    assert_eq!(
        sources[2],
        json!({"row": 2, "source": "a.csv", "line": 5, "error": "the text is empty"})
    );
    assert_eq!(sources[3], json!({"row": 3, "source": "a.csv", "line": 6}));
}

#[test]
fn a_text_that_is_cut_is_counted_and_marked_or_refused() {
    let shell = shell();
    shell.write("a.txt", format!("the cat\n{}\n", "a ".repeat(99)));
    let run = |line: &str| Run::of(&mut shell.command(line));
    for task in [
        "embed encoders/bert",
        "classify encoders/distilbert",
        "rerank encoders/bert-reranker --query a --unsorted",
    ] {
        let marked = run(&format!("{task} a.txt --json")).succeeded();
        assert_eq!(marked.field("truncated"), [Value::Null, json!(true)]);
        assert!(
            marked.stderr.contains("truncated 1 of 2 inputs"),
            "{}",
            marked.stderr
        );
        let strict = run(&format!("{task} a.txt --json --no-truncate"));
        strict.failed_with(&[
            "a.txt:2: the text has more than the limit of",
            "1 of 2 inputs failed",
        ]);
        assert_eq!(strict.origins(), ["a.txt:1"]);
    }
    let table = run("embed encoders/bert a.txt").stdout;
    assert!(
        table.contains("a.txt:2 (truncated)") && !table.contains("a.txt:1 (truncated)"),
        "{table}"
    );
    run("embed encoders/bert a.txt -o out.npy").succeeded();
    assert_eq!(
        json_lines(&shell.read("out.sources.jsonl"))[1]["truncated"],
        true
    );
}

#[test]
fn no_answer_leaves_the_output_as_it_was() {
    let shell = shell();
    for output in ["out.npy", "out.jsonl"] {
        shell.write(output, "earlier");
        let run = Run::of(&mut shell.command(&format!("embed {EMBEDDER} absent.txt -o {output}")));
        run.failed_with(&["absent.txt: there is no such file", "was not written"]);
        assert_eq!(shell.read(output), b"earlier");
    }
    assert_eq!(fs::read_dir(shell.path("")).unwrap().count(), 5);
    shell.fails(
        &format!("embed {EMBEDDER} --text cat -o absent/out.npy"),
        "cannot write `absent/out.",
    );
}

#[test]
fn settings_are_applied_and_stored() {
    let shell = shell();
    let settings = "--pooling max --normalize=false --max-length 9 --prefix dog,";
    let options = Options::new()
        .pooling("max")
        .normalize(false)
        .max_length(9)
        .prefix("dog,");
    let expected = embeddings(&options, &["the cat sat on a mat"]);
    assert_ne!(
        expected,
        embeddings(&Options::new(), &["the cat sat on a mat"])
    );
    shell.write("a.txt", "the cat sat on a mat");
    shell.succeeds(&format!("compile {EMBEDDER} {settings}"));
    for model in [&format!("{EMBEDDER} {settings}"), "bert.schwann"] {
        assert_eq!(
            floats(&[shell.json(&format!("embed {model} a.txt"))["embedding"].clone()]),
            expected
        );
    }
}

#[test]
fn photos_are_classified_past_a_damaged_one() {
    let shell = shell();
    let photo = fs::read(encoders().join("wide.png")).unwrap();
    fs::create_dir(shell.path("photos")).unwrap();
    shell.write("photos/a.png", &photo[..100]);
    shell.write("photos/b.PNG", &photo);
    let run = Run::of(&mut shell.command("classify encoders/vit photos absent --top-k 2 --json"));
    run.failed_with(&[
        "photos/a.png: ",
        "absent: there is no such file or folder; this model reads images",
        "2 of 3",
    ]);
    assert_eq!(run.origins(), ["photos/b.PNG"]);
    let expected = model("vit", &Options::new())
        .classify([Input::image(photo)], 2)
        .unwrap()
        .remove(0);
    let label = |one: &Value| {
        (
            one["label"].as_str().unwrap().to_owned(),
            one["score"].as_f64().unwrap() as f32,
        )
    };
    assert_eq!(
        run.field("labels")[0]
            .as_array()
            .unwrap()
            .iter()
            .map(label)
            .collect::<Vec<_>>(),
        expected
    );

    let piped = Run::of(
        shell
            .command("classify encoders/vit")
            .stdin(fs::File::open(shell.path("photos/b.PNG")).unwrap()),
    );
    let (best, score) = &expected[0];
    assert!(piped.succeeded().stdout.starts_with(&format!(
        "source  score   label\nstdin   {score:.4}  {best}\n"
    )));
}

#[test]
fn rerank_gives_the_best_first_and_an_array_in_order() {
    let shell = shell();
    let texts = many_texts();
    shell.write("a.txt", texts.join("\n"));
    let scores = model("bert-reranker", &Options::new())
        .rerank("cat", &texts)
        .unwrap();
    let mut order: Vec<_> = (0..texts.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let ranked: Vec<_> = order.iter().map(|index| index + 1).collect();

    let rerank = |options| {
        Run::of(&mut shell.command(&format!(
            "rerank encoders/bert-reranker --query cat a.txt {options}"
        )))
        .succeeded()
    };
    assert_eq!(rerank("--json").field("line"), ranked);
    assert_eq!(rerank("--json --top-k 7").field("line"), ranked[..7]);
    assert_eq!(floats(&rerank("--json --unsorted").field("score")), scores);
    rerank("-o scores.npy");
    let file = shell.read("scores.npy");
    assert!(array(&file).0.contains("(600, )") && array(&file).1 == scores);
}

#[test]
fn control_characters_reach_no_output() {
    let shell = shell();
    let text = "a \u{1b}[31mcat\u{9b}\u{202e}";
    shell.write("\u{7}.txt", text);
    let [table, json] = ["", "--json"]
        .map(|form| Run::of(&mut shell.command(&format!("embed {EMBEDDER} \u{7}.txt {form}"))));
    assert!(
        table.stdout.contains("\\u0007.txt:1")
            && table.stdout.ends_with("  a \\u001b[31mcat\\u009b\\u202e\n")
    );
    assert!(
        json.stdout
            .trim_end()
            .chars()
            .all(|c| matches!(c, ' '..='~'))
    );
    assert_eq!(json.field("text"), [text]);
}

#[test]
fn a_slow_pipe_is_answered_at_once_and_a_closed_one_ends_quietly() {
    let shell = shell();
    for (options, header) in [("", ""), ("--column text", "text;id\r")] {
        let mut command = shell.command(&format!("embed {EMBEDDER} --json {options}"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        let rest = if header.is_empty() { "\n" } else { ";1\r" };
        write!(stdin, "{header}").unwrap();
        for text in ["a", "the cat"] {
            write!(stdin, "{text}{rest}").unwrap();
            assert_eq!(
                json_lines(stdout.next().unwrap().unwrap().as_bytes())[0]["text"],
                text
            );
        }
        drop(stdout);
        // Another test's child may hold the pipe for a moment, between its fork and its exec.
        while write!(stdin, "unread{rest}").is_ok() {}
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty());
    }
}

#[test]
fn samples_may_be_texts_pairs_or_photos() {
    let shell = shell();
    shell.write(
        "a.csv",
        "title;body\na cat;the cat sat\na dog;\na mat;on a mat\n",
    );
    let cases = [
        "bert --samples a.csv --column body",
        "bert-reranker --samples a.csv --column body --query cat",
        "vit --samples photos",
    ];
    fs::create_dir(shell.path("photos")).unwrap();
    for photo in ["wide.png", "tall.png"] {
        fs::copy(encoders().join(photo), shell.path("photos").join(photo)).unwrap();
    }
    for case in cases {
        let run =
            Run::of(&mut shell.command(&format!("compile encoders/{case} --auto-cast-type bf16")))
                .succeeded();
        assert!(
            run.stderr.contains("the worst of 2 samples"),
            "{}",
            run.stderr
        );
        assert_eq!(
            run.stderr.contains("not among the samples: a.csv:3"),
            case.contains("a.csv")
        );
    }
    shell.fails(
        "compile encoders/bert --samples a.csv",
        "one of `title`, `body`",
    );
}

#[test]
fn inspect_tells_the_tasks() {
    let shell = shell();
    assert!(
        shell
            .succeeds("inspect encoders/vit")
            .lines()
            .next()
            .unwrap()
            .ends_with("  classify (images)")
    );
    assert_eq!(
        shell.json("inspect encoders/bert-reranker")["tasks"],
        json!(["classify", "rerank"])
    );
    assert_eq!(shell.json("inspect model.onnx")["tasks"], json!([]));
}

#[test]
fn mistakes_are_told_before_any_input_is_read() {
    let shell = shell();
    shell.write("a.jsonl", "\"the cat\"");
    let cases = [
        ("embed encoders/bert a.jsonl -o out.csv", ".jsonl or .npy"),
        ("embed encoders/bert a.jsonl -o ./a.jsonl", "also an input"),
        (
            "embed encoders/bert a.jsonl --encoding klingon",
            "windows-1252",
        ),
        ("embed encoders/bert a.jsonl --pooling median", "mean"),
        ("classify encoders/distilbert a.jsonl --top-k 0", "--top-k"),
        (
            "classify encoders/distilbert a.jsonl -o out.npy",
            "cannot hold labels",
        ),
        ("classify encoders/vit --text cat", "reads images"),
        ("rerank encoders/bert-reranker a.jsonl", "--query"),
        (
            "rerank encoders/bert-reranker --query cat a.jsonl --top-k 1 -o out.npy",
            "--top-k",
        ),
        ("compile encoders/bert --column body", "--samples"),
    ];
    for (line, cause) in cases.iter() {
        shell.refuses(line, cause);
    }
    shell.fails(
        "classify encoders/bert absent.txt",
        "cannot classify; it can embed",
    );
    shell.fails("embed model.onnx absent.txt", "only arrays");
}
