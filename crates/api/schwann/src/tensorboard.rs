//! Encodes TensorBoard's event files, for profiles and for training runs.

use std::time::SystemTime;

use prost::Message;

/// TensorFlow's `Event`. It and the messages below have only the fields that are written here.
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
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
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
pub(crate) struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    number: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histogram: Option<Histogram>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<StringTensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct StringTensor {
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

/// A file name that TensorBoard looks for, and that sorts after the earlier ones.
pub(crate) fn file_name() -> String {
    format!("events.out.tfevents.{:.6}.schwann", now())
}

/// The records that a file begins with. They make TensorBoard discard what earlier files of the
/// folder have from `first_step` on.
pub(crate) fn header(first_step: usize) -> Vec<u8> {
    const START: i32 = 1;
    let version = Event {
        wall_time: now(),
        file_version: Some("brain.Event:2".into()),
        ..Event::default()
    };
    let start = Event {
        wall_time: now(),
        step: first_step as i64,
        session_log: Some(SessionLog { status: START }),
        ..Event::default()
    };
    [record(&version), record(&start)].concat()
}

/// The record to append for the `values` of `step`.
pub(crate) fn summary(step: usize, values: Vec<Value>) -> Vec<u8> {
    record(&Event {
        wall_time: now(),
        step: step as i64,
        summary: Some(Summary { values }),
        ..Event::default()
    })
}

impl Value {
    /// A point of the curve `tag`.
    pub(crate) fn scalar(tag: impl Into<String>, number: f64) -> Self {
        Self {
            tag: tag.into(),
            number: Some(number as f32),
            ..Self::default()
        }
    }

    /// A text in Markdown.
    pub(crate) fn text(tag: impl Into<String>, text: String) -> Self {
        const STRING: i32 = 7;
        let metadata = Some(Metadata {
            plugin: Some(Plugin {
                name: "text".into(),
            }),
        });
        Self {
            tag: tag.into(),
            tensor: Some(StringTensor {
                dtype: STRING,
                text,
            }),
            metadata,
            ..Self::default()
        }
    }

    /// The distribution of the finite ones among `numbers`.
    #[cfg(feature = "train")]
    pub(crate) fn histogram(
        tag: impl Into<String>,
        numbers: impl Iterator<Item = f64> + Clone,
    ) -> Self {
        const BUCKETS: usize = 30;
        let numbers = numbers.filter(|number| number.is_finite());
        let min = numbers.clone().reduce(f64::min).unwrap_or(0.0);
        let max = numbers.clone().reduce(f64::max).unwrap_or(0.0);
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
            let bucket = ((number - min) / width) as usize;
            histogram.counts[bucket.min(BUCKETS - 1)] += 1.0;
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

/// Frames `event` as a TFRecord: its length and its bytes, each followed by a checksum.
fn record(event: &Event) -> Vec<u8> {
    let data = event.encode_to_vec();
    let len = (data.len() as u64).to_le_bytes();
    [&len[..], &masked_crc(&len), &data, &masked_crc(&data)].concat()
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}
