//! How texts are found in arguments, files and folders, as people really give them.

use std::fs;

use crate::answers::{EMBEDDER, Run, shell};

const TEXTS: [&str; 3] = ["Fine, really", "the café is \"bad\"", "one; two"];
const CLEAN: &str =
    "id,text,stars\n1,\"Fine, really\",5\n2,\"the café is \"\"bad\"\"\",1\n3,one; two,3\n";

fn embed(file: &str, contents: impl AsRef<[u8]>, options: &str) -> Run {
    let shell = shell();
    shell.write(file, contents);
    Run::of(&mut shell.command(&format!("embed {EMBEDDER} {file} --json {options}")))
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

fn windows_1252(text: &str) -> Vec<u8> {
    text.chars().map(|c| u8::try_from(c).unwrap()).collect()
}

#[test]
fn a_table_gives_the_same_however_it_was_saved() {
    let clean = embed("a.csv", CLEAN, "").succeeded();
    assert_eq!(clean.field("text"), TEXTS);
    assert_eq!(clean.origins(), ["a.csv:2", "a.csv:3", "a.csv:4"]);
    let semicolons =
        "id;text;stars\n1;Fine, really;5\n2;\"the café is \"\"bad\"\"\";1\n3;\"one; two\";3\n";
    let tabs = "id\ttext\r\n1\tFine, really\r\n2\tthe café is \"bad\"\r\n3\tone; two\r\n";
    let spaced = "id, text \n1, \"Fine, really\" \n2,  the café is \"bad\"\n3, one; two";
    let cases: [(&str, Vec<u8>, &str); _] = [
        ("a.CSV", format!("\u{feff}{CLEAN}").into(), ""),
        (
            "a.csv",
            utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
            "",
        ),
        (
            "a.txt",
            utf16(&format!("\u{feff}{tabs}"), u16::to_le_bytes),
            "--column text",
        ),
        (
            "a.csv",
            utf16(CLEAN, u16::to_le_bytes),
            "--encoding utf-16le",
        ),
        ("a.csv", windows_1252(CLEAN), "--encoding windows-1252"),
        (
            "a.csv",
            format!("\u{feff}{CLEAN}").into(),
            "--encoding windows-1252",
        ),
        ("a.csv", CLEAN.replace('\n', "\r").into(), ""),
        ("a.csv", CLEAN.replace('\n', ",\n").into(), ""),
        ("a.csv", CLEAN.replacen('\n', ",\n", 1).into(), ""),
        (
            "a.csv",
            format!("\n,,\n{}", CLEAN.replace('\n', "\n \n,,\n")).into(),
            "",
        ),
        ("a.csv", CLEAN.replace("text", " TEXT ").into(), ""),
        ("a.csv", CLEAN.replace("text", "review").into(), ""),
        (
            "a.csv",
            CLEAN.replace("text", "\"Review\nText\"").into(),
            "--column review_text",
        ),
        (
            "a.csv",
            format!("Reviews,,\nExported:,today,\n\n{CLEAN}").into(),
            "--column text",
        ),
        (
            "a.csv",
            CLEAN.replace("id,text,stars\n", "").into(),
            "--no-header",
        ),
        (
            "a.csv",
            CLEAN.replace("id,text,stars\n", "").into(),
            "--no-header --column 2",
        ),
        (
            "a.csv",
            CLEAN.replace("\n3,", "\nid,text,stars\n3,").into(),
            "",
        ),
        ("a.csv", format!("Text\n\n{CLEAN}").into(), ""),
        (
            "a.csv",
            format!("Reviews\n\ntext\n{}", TEXTS.join("\n")).into(),
            "",
        ),
        ("a.csv", semicolons.into(), ""),
        ("a.csv", semicolons.replace("text", "Meinung").into(), ""),
        ("a.csv", format!("sep=;\n{semicolons}").into(), ""),
        ("a.csv", spaced.into(), ""),
        ("a.tsv", tabs.into(), ""),
        ("a.csv", format!("text\n{}", TEXTS.join("\n")).into(), ""),
        ("a.dat", CLEAN.into(), "--format csv"),
        (
            "a.txt",
            format!(
                "\u{feff}{} \r\n\r\n{}\r\u{feff}{}",
                TEXTS[0], TEXTS[1], TEXTS[2]
            )
            .into(),
            "",
        ),
        (
            "a.jsonl",
            TEXTS.map(|text| format!("{text:?}\n")).concat().into(),
            "",
        ),
        (
            "a.jsonl",
            TEXTS
                .map(|text| format!("{{\"by\": \"A B\", \"Text\": {text:?}}}\r\n\n"))
                .concat()
                .into(),
            "",
        ),
        (
            "a.log",
            TEXTS
                .map(|text| format!("{{\"id\": \"a1\", \"body\": {text:?}}}\n"))
                .concat()
                .into(),
            "",
        ),
    ];
    for (place, (file, contents, options)) in cases.into_iter().enumerate() {
        let run = embed(file, contents, options).succeeded();
        assert_eq!(run.field("text"), TEXTS, "case {place}");
        assert_eq!(
            run.field("embedding"),
            clean.field("embedding"),
            "case {place}"
        );
    }
}

#[test]
fn a_title_above_the_header_is_passed_over() {
    let titles = [
        "Reviews\n",
        "Reviews of March\n\n",
        "Reviews,,\n,,\n",
        "Reviews, all shops, March 2026\n",
        "\"Reviews, March\",,\nExported:,today,\n\n",
        "# From the shop\n# 3 rows\n",
    ];
    let tables = [
        CLEAN.into(),
        CLEAN.replace("text", "body"),
        "id;body\n1;Fine, really\n".into(),
    ];
    let shell = shell();
    fs::create_dir(shell.path("tables")).unwrap();
    let mut expected = Vec::new();
    for (place, title) in titles.iter().enumerate() {
        for (kind, table) in tables.iter().enumerate() {
            let title = if table.starts_with("id;") {
                title.replace(",,", ";").replace(",today,", ";today")
            } else {
                title.to_string()
            };
            shell.write(&format!("tables/{place}-{kind}.csv"), title + table);
            expected.extend(TEXTS.into_iter().take(table.lines().count() - 1));
        }
    }
    let run = Run::of(&mut shell.command(&format!("embed {EMBEDDER} tables --json"))).succeeded();
    assert_eq!(run.field("text"), expected);
    assert_eq!(run.origins()[0], "tables/0-0.csv:3");
}

#[test]
fn a_first_row_is_not_taken_for_the_header() {
    for table in [
        "product,review\n\nkettle,too loud\ncafe,so so\n",
        ",review\na,too loud\nb,so so\n",
    ] {
        assert_eq!(
            embed("a.csv", table, "").succeeded().field("text"),
            ["too loud", "so so"]
        );
    }
}

#[test]
fn a_file_that_cannot_be_read_gets_its_cause() {
    let cases: [(&str, Vec<u8>, &str, &str); _] = [
        (
            "a.csv",
            utf16(CLEAN, u16::to_le_bytes),
            "",
            "--encoding utf-16le",
        ),
        (
            "a.txt",
            utf16("кот и пёс\n", u16::to_be_bytes),
            "",
            "--encoding utf-16be",
        ),
        ("a.xlsx", b"PK\x03\x04\x14\0".into(), "", "Excel"),
        ("a.csv", b"\xd0\xcf\x11\xe0\xa1\xb1".into(), "", "Excel"),
        ("a.pdf", b"%PDF-1.7\n".into(), "", "PDF"),
        ("a.png", b"\x89PNG\r\n".into(), "", "an image"),
        ("a.bin", vec![0; 100], "", "binary"),
        ("a.csv", Vec::new(), "", "no text"),
        ("a.csv", b"id,text\n".into(), "", "no text"),
        (
            "a.csv",
            b"id,title,body\n1,a cat,the mat\n".into(),
            "",
            "one of `id`, `title`, `body`",
        ),
        (
            "a.csv",
            CLEAN.into(),
            "--column body",
            "no column `body`; give `--column` one of `id`, `text`, `stars`",
        ),
        (
            "a.csv",
            b"product,review\nkettle,\n".into(),
            "",
            "one of `product`, `review`",
        ),
        (
            "a.csv",
            b"text,text\na,b\n".into(),
            "",
            "2 columns are named `text`",
        ),
        (
            "a.csv",
            CLEAN.replace("id,text,stars\n", "").into(),
            "",
            "--no-header",
        ),
        (
            "a.csv",
            b"kind,body\ntext,a cat\n".into(),
            "",
            "header is on line 2",
        ),
        (
            "a.csv",
            b"kind,body\n\ntext,a cat\n".into(),
            "",
            "header is on line 3",
        ),
        (
            "a.csv",
            b"review\nFine, really\nGood, too\n".into(),
            "",
            "line 1 does not look like",
        ),
        (
            "a.csv",
            b"Reviews\n\nbody\na cat\n".into(),
            "",
            "may be the header or a title",
        ),
        ("a.json", b"[{\"text\": \"a\"}]".into(), "", "JSON array"),
        (
            "a.json",
            b"{\n\"text\": \"a\"\n}".into(),
            "",
            "spread over lines",
        ),
        (
            "a.jsonl",
            br#"{"q": "a cat", "a": "the mat"}"#.into(),
            "",
            "not clear which",
        ),
        ("a.jsonl", b"a cat".into(), "", "not JSON"),
    ];
    for (file, contents, options, cause) in cases {
        let run = embed(file, contents, options);
        run.failed_with(&[cause]);
        assert!(
            run.stdout.is_empty() && run.stderr.starts_with(&format!("error: {file}: ")),
            "{}",
            run.stderr
        );
    }
}

#[test]
fn a_bad_row_takes_no_other_with_it() {
    let table = "id,text\r\n1,\"two\r\n\r\nparts\"\r\n2,\"never closed\r\n3,kept\r\n4,\"also kept\"\r\n5,a, b\r\n6,\r\n7,café\r\n8,last";
    let run = embed("a.csv", windows_1252(table), "");
    assert_eq!(
        run.field("text"),
        ["two\n\nparts", "kept", "also kept", "last"]
    );
    assert_eq!(run.origins(), ["a.csv:2", "a.csv:6", "a.csv:7", "a.csv:11"]);
    run.failed_with(&[
        ":5: a quoted cell",
        ":8: the table has 2",
        ":9: the text is empty",
        ":10: the byte 0xe9",
        "4 of 8",
    ]);

    let run = embed(
        "a.jsonl",
        "{\"id\": \"x y\"}\n{\"text\": \"kept\"}\n{\"text\": null}\n{\"text\": \n7\n",
        "",
    );
    assert_eq!(run.origins(), ["a.jsonl:2"]);
    run.failed_with(&[
        ":1: the object has no field",
        ":3: `text` is null",
        ":4: the line is not JSON",
        ":5: ",
        "4 of 5",
    ]);
}

#[test]
fn quotes_are_text_in_a_tab_separated_file_that_does_not_pair_them() {
    let run = embed(
        "a.tsv",
        "text\tlabel\n\"Jaws\" is long\t0\n\"never closed\t1\nit is 6\"\t\"0\"\n",
        "",
    )
    .succeeded();
    assert_eq!(
        run.field("text"),
        ["\"Jaws\" is long", "\"never closed", "it is 6\""]
    );
}

#[test]
fn a_table_that_is_read_as_lines_gets_a_note() {
    assert!(
        embed("a.txt", CLEAN, "")
            .succeeded()
            .stderr
            .contains("give `--format csv`")
    );
    assert_eq!(
        embed("a.txt", CLEAN, "--format lines").succeeded().stderr,
        ""
    );
    assert_eq!(embed("a.txt", TEXTS.join("\n"), "").succeeded().stderr, "");
}

#[test]
fn a_mistyped_path_is_not_a_text() {
    let shell = shell();
    fs::create_dir(shell.path("my docs")).unwrap();
    let embed = |arguments: &[&str]| {
        Run::of(
            shell
                .command(&format!("embed {EMBEDDER} --json"))
                .args(arguments),
        )
    };
    for path in [
        "reviews.cvs",
        "my reviews.csv",
        "docs/reviews",
        "my docs/first one",
        "~/a b",
    ] {
        let run = embed(&[path, "a cat"]);
        assert_eq!(run.origins(), ["argument:2"]);
        run.failed_with(&[
            "no such file or folder; if it is a text, give `--text`",
            "1 of 2",
        ]);
    }
    let sentences = [
        "It is fine.",
        "this and/or that",
        "see example.com",
        &"long ".repeat(2000),
    ];
    let run = embed(&sentences).succeeded();
    assert_eq!(run.origins().len(), 4);
    assert!(
        run.stderr.starts_with("warning: truncated 1 of 4") && run.stderr.lines().count() == 1,
        "{}",
        run.stderr
    );
    assert!(
        embed(&["docs"])
            .succeeded()
            .stderr
            .contains("no file or folder is named `docs`")
    );
    assert_eq!(
        embed(&["--text", "my docs", "a.csv", "-"])
            .succeeded()
            .field("text"),
        ["my docs", "a.csv", "-"]
    );
}

#[test]
fn a_folder_gives_its_texts_in_order_and_never_the_output() {
    let shell = shell();
    fs::create_dir_all(shell.path("docs/b")).unwrap();
    for file in ["c.md", "b/z.TXT", "a.txt", ".hidden.txt", "x.pdf"] {
        shell.write(&format!("docs/{file}"), "one\ntwo\n");
    }
    let command = |options| shell.command(&format!("embed {EMBEDDER} docs {options}"));
    let run = Run::of(&mut command("--json")).succeeded();
    assert_eq!(
        run.origins(),
        [
            "docs/a.txt:1",
            "docs/a.txt:2",
            "docs/b/z.TXT:1",
            "docs/b/z.TXT:2",
            "docs/c.md"
        ]
    );
    assert!(
        run.stderr
            .contains("passing over files of other kinds: `docs/x.pdf`\n")
    );
    assert_eq!(
        Run::of(&mut command("--json --format document")).field("text"),
        ["one\ntwo"; 3]
    );

    Run::of(command("--json").stdout(fs::File::create(shell.path("docs/out.jsonl")).unwrap()))
        .succeeded();
    assert_eq!(shell.read("docs/out.jsonl"), run.stdout.as_bytes());
    Run::of(&mut command("-o docs/out.jsonl")).succeeded();
    assert_eq!(shell.read("docs/out.jsonl"), run.stdout.as_bytes());
}
