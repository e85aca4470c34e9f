//! TensorBoard's event files: each measure as a series over the steps, and the steps as a table.

use std::time::SystemTime;

use prost::Message;

use crate::{Report, Section};

/// The parts of TensorFlow's messages that are used here.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    number: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Text>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Text {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(string, tag = "8")]
    text: String,
}

#[derive(Message)]
struct Metadata {
    #[prost(message, optional, tag = "1")]
    plugin: Option<Plugin>,
}

#[derive(Message)]
struct Plugin {
    #[prost(string, tag = "1")]
    name: String,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

pub fn file_name() -> String {
    format!("events.out.tfevents.{:.6}.schwann", now())
}

pub fn of(report: &Report) -> Vec<u8> {
    const STRING: i32 = 7;
    let event = |step: usize, values| Event {
        wall_time: now(),
        step: step as i64,
        file_version: None,
        summary: Some(Summary { values }),
    };
    let mut events = vec![Event { wall_time: now(), file_version: Some("brain.Event:2".into()), ..Event::default() }];
    for (section, number) in report.sections.iter().zip(1..) {
        let tag = |measure: &str| format!("{number}. {}/{measure}", section.title().replace('/', " "));
        let metadata = Some(Metadata { plugin: Some(Plugin { name: "text".into() }) });
        let tensor = Some(Text { dtype: STRING, text: markdown(section) });
        events.push(event(0, vec![Value { tag: tag("steps"), number: None, tensor, metadata }]));
        events.extend(section.steps.iter().map(|step| &step.cost).enumerate().map(|(index, cost)| {
            let measures = [
                ("microseconds", cost.seconds * 1e6),
                ("gflops", cost.gflops),
                ("gb_per_second", cost.gb_per_second),
                ("share_of_roof", cost.share_of_roof),
            ];
            event(
                index,
                measures
                    .map(|(name, value)| Value { tag: tag(name), number: Some(value as f32), ..Value::default() })
                    .into(),
            )
        }));
    }
    events.iter().flat_map(|event| record(&event.encode_to_vec())).collect()
}

fn markdown(section: &Section) -> String {
    // As entities, which neither Markdown nor HTML takes for anything but text.
    let text = |text: &str| -> String {
        text.chars()
            .map(|c| if c.is_alphanumeric() || " /.,".contains(c) { c.into() } else { format!("&#{};", c as u32) })
            .collect()
    };
    let rows = section.steps.iter().enumerate().map(|(index, step)| {
        let (cost, kernel, nodes) = (&step.cost, text(&step.kernel), text(&step.nodes.join(", ")));
        format!(
            "| {index} | {:.1} | {:.1} | {:.0}% | {kernel} | {nodes} |\n",
            cost.seconds * 1e6,
            cost.gflops,
            cost.share_of_roof * 100.0
        )
    });
    rows.fold("| step | µs | GFLOP/s | of roof | kernel | layers |\n|--:|--:|--:|--:|---|---|\n".into(), |all, row| {
        all + &row
    })
}

fn record(data: &[u8]) -> Vec<u8> {
    let masked = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let len = (data.len() as u64).to_le_bytes();
    [&len[..], &masked(&len), data, &masked(data)].concat()
}
