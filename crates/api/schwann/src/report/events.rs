//! TensorBoard's event files.

use std::time::SystemTime;

use prost::Message;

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
    #[prost(message, optional, tag = "7")]
    session: Option<Session>,
}

#[derive(Message)]
struct Session {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    count: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_of_squares: f64,
    #[prost(double, repeated, tag = "6")]
    upper_edges: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    counts: Vec<f64>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

/// One measure at one step.
#[derive(Message)]
pub struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    number: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histogram: Option<Histogram>,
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
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

/// A name that TensorBoard looks for, and that sorts after the earlier ones.
pub fn file_name() -> String {
    format!("events.out.tfevents.{:.6}.schwann", now())
}

/// What a file begins with. What earlier files in its folder say from `first_step` on no longer
/// counts.
pub fn opening(first_step: usize) -> Vec<u8> {
    const START: i32 = 1;
    let version = Event {
        wall_time: now(),
        file_version: Some("brain.Event:2".into()),
        ..Event::default()
    };
    let start = Event {
        wall_time: now(),
        step: first_step as i64,
        session: Some(Session { status: START }),
        ..Event::default()
    };
    [version, start]
        .iter()
        .flat_map(|event| record(&event.encode_to_vec()))
        .collect()
}

/// What is appended for the `values` of `step`.
pub fn at(step: usize, values: Vec<Value>) -> Vec<u8> {
    record(
        &Event {
            wall_time: now(),
            step: step as i64,
            summary: Some(Summary { values }),
            ..Event::default()
        }
        .encode_to_vec(),
    )
}

impl Value {
    /// A point of a curve.
    pub fn point(tag: impl Into<String>, number: f64) -> Self {
        Self {
            tag: tag.into(),
            number: Some(number as f32),
            ..Self::default()
        }
    }

    /// Markdown.
    pub fn text(tag: impl Into<String>, text: String) -> Self {
        const STRING: i32 = 7;
        let metadata = Some(Metadata {
            plugin: Some(Plugin {
                name: "text".into(),
            }),
        });
        Self {
            tag: tag.into(),
            tensor: Some(Text {
                dtype: STRING,
                text,
            }),
            metadata,
            ..Self::default()
        }
    }

    /// How the finite ones among `numbers` are distributed.
    pub fn histogram(tag: impl Into<String>, numbers: impl Iterator<Item = f64> + Clone) -> Self {
        const BUCKETS: usize = 30;
        let numbers = numbers.filter(|number| number.is_finite());
        let (min, max) = numbers
            .clone()
            .map(|x| (x, x))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or_default();
        let width = (max - min) / BUCKETS as f64;
        let upper_edges = (1..=BUCKETS)
            .map(|bucket| min + width * bucket as f64)
            .collect();
        let mut histogram = Histogram {
            min,
            max,
            upper_edges,
            counts: vec![0.0; BUCKETS],
            ..Histogram::default()
        };
        for number in numbers {
            histogram.counts[(((number - min) / width) as usize).min(BUCKETS - 1)] += 1.0;
            histogram.count += 1.0;
            histogram.sum += number;
            histogram.sum_of_squares += number * number;
        }
        Self {
            tag: tag.into(),
            histogram: Some(histogram),
            ..Self::default()
        }
    }
}

fn record(data: &[u8]) -> Vec<u8> {
    let masked = |bytes: &[u8]| {
        crc32c::crc32c(bytes)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8)
            .to_le_bytes()
    };
    let len = (data.len() as u64).to_le_bytes();
    [&len[..], &masked(&len), data, &masked(data)].concat()
}
