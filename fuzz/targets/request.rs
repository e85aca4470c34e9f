//! Posts a request to a server of miniature models. Any answer is right but a server error.
//!
//! The input is the path, a newline and the body. A zero byte in the body ends KServe's JSON, and
//! binary tensors follow it. With the path `schema` the body is a JSON schema, which a model then
//! follows for some tokens.
#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use schwann::{Decoding, ErrorKind, Finish, LLM};
use schwann_fuzz::{json, mutate_with, options};
use schwann_serve::{Engine, InProcess, NamedModel, Settings, Sites};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// It uses what the templates of real models do: tools, calls, thoughts, and arguments of its own.
const TEMPLATE: &str = "{{ bos_token }}\
    {% for tool in tools or [] %}{{ tool.function.name }}{{ tool | tojson(indent=1) | length }}{% endfor %}\
    {% for document in documents or [] %}{{ document.text[:9] }}{% endfor %}\
    {% for message in messages %}{{ message.role.upper() }}{{ message.content.split('</think>')[-1] | trim }}\
    {% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}\
    {{ eos_token }}{% endfor %}{% if enable_thinking %}<think>{% endif %}";

static CHAT: LazyLock<LLM> = LazyLock::new(chat);
static SERVER: LazyLock<InProcess> = LazyLock::new(server);

fuzz_target!(|input: &[u8]| {
    let Some((path, body)) = split(input, b'\n') else {
        return;
    };
    match (str::from_utf8(path), str::from_utf8(body)) {
        (Ok("schema"), Ok(schema)) => follow(schema),
        (Ok(path), _) => post(path, body),
        _ => {}
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mutate = |input: &[u8], rng: &mut fastrand::Rng| {
        let (path, body) = split(input, b'\n')?;
        let (text, binary) =
            body.split_at(split(body, 0).map_or(body.len(), |(text, _)| text.len()));
        Some([path, b"\n", &json::mutate(text, rng)?, binary].concat())
    };
    mutate_with(mutate, data, [size, max_size], seed)
});

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let place = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..place], &bytes[place + 1..]))
}

fn post(path: &str, body: &[u8]) {
    let answer = match split(body, 0) {
        Some((text, binary)) => SERVER.post(
            path,
            &[("Inference-Header-Content-Length", &text.len().to_string())],
            &[text, binary].concat(),
        ),
        None => SERVER.post(path, &[], body),
    };
    let Some((status, answer)) = answer else {
        return;
    };
    let answer = String::from_utf8_lossy(&answer);
    let has_failed = status >= 500 || status == 200 && answer.contains(r#""type":"server_error""#);
    assert!(
        !has_failed || answer.contains("--timeout"),
        "{status}: {answer}"
    );
}

fn follow(schema: &str) {
    match CHAT.generate(
        "the",
        &Decoding::new()
            .json_schema(schema)
            .max_tokens(24)
            .temperature(9.0)
            .seed(1),
    ) {
        // The options of the grammar compiler can replace JSON's punctuation.
        Ok(reply) if reply.finish == Finish::Stop && !schema.contains("x-guidance") => {
            assert!(
                serde_json::from_str::<&serde_json::value::RawValue>(&reply.text).is_ok(),
                "{}",
                reply.text
            );
        }
        Ok(_) => {}
        Err(error) => assert_eq!(error.kind(), ErrorKind::Option, "{error}"),
    }
}

fn chat() -> LLM {
    let folder = tempfile::tempdir().expect("the temporary folder is writable");
    for file in fs::read_dir(Path::new(ROOT).join("tests/generation/chat"))
        .expect("the tests have it")
        .flatten()
    {
        fs::copy(file.path(), folder.path().join(file.file_name()))
            .expect("the temporary folder has room");
    }
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE)
        .expect("the temporary folder has room");
    LLM::open(folder.path(), &options()).expect("the miniature is sound")
}

fn server() -> InProcess {
    let mut models = vec![NamedModel {
        names: vec!["chat".into()],
        engine: Engine::Language(chat().into()),
    }];
    for (name, path) in [
        ("bert", "tests/encoders/bert"),
        ("reranker", "tests/encoders/bert-reranker"),
        ("resnet", "tests/encoders/resnet"),
        ("digits", "examples/digits/model.onnx"),
    ] {
        let model = schwann::compile(Path::new(ROOT).join(path), &options().dynamic_batch(true));
        models.push(NamedModel {
            names: vec![name.into()],
            engine: Engine::Plain(model.expect("it is sound").into()),
        });
    }
    let settings = Settings {
        api_key: None,
        sites: Sites::default(),
        max_body: 1 << 20,
        max_pixels: 1 << 20,
        max_queue: 16,
        // A request may ask for 128 long outputs.
        timeout: Duration::from_millis(200),
        client_timeout: Duration::from_secs(1),
    };
    InProcess::new(settings, models).expect("the system has the resources")
}
