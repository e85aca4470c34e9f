//! Counts the messages of a file before it is decoded. Two bytes can stand for a message that takes
//! hundreds in memory, and the decoder cannot survive a failed allocation.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::error::{Outcome, ensure};

/// The most nodes, attributes, tensors and other messages. Real models have three or four for each
/// node.
const MAX_MESSAGES: usize = 2_000_000;
/// The most names, and other strings and lists.
const MAX_STRINGS: usize = 20_000_000;
/// How deeply subgraphs may nest. Each takes three of the hundred levels of messages that the
/// decoder allows.
const MAX_SUBGRAPH_DEPTH: usize = 30;

/// The messages of `proto.rs`, as far as they differ in the messages that they can hold many of.
#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    ContainerType,
    TensorType,
    Shape,
    Flat,
}

impl Message {
    /// The message in the field with this tag.
    fn field(self, tag: u32) -> Option<Self> {
        use Message::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph | Attribute, 5) => Tensor,
            (Graph, 11 | 12) => ValueInfo,
            (ValueInfo, 2) | (Attribute, 14) | (ContainerType, 1) => Type,
            (Type, 4 | 9) => ContainerType,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8) | (Function, 9) | (Tensor, 13) | (Shape, 1) => Flat,
            _ => return None,
        })
    }
}

/// Fails if the serialized model is beyond a limit. The count ends at any damage, which is for the
/// decoder to report.
pub fn check(model: &[u8]) -> Outcome<()> {
    /// The decoder gives up at this depth, so nothing below it takes memory.
    const DECODED_DEPTH: usize = 100;
    let mut messages = 0;
    let mut strings = 0;
    // The messages that are open, each with what is left of it and the number of graphs around
    // that.
    let mut open = vec![(Message::Model, model, 0)];
    while let Some((message, rest, graphs)) = open.last_mut().filter(|_| messages <= MAX_MESSAGES) {
        let Some((tag, contents)) = next_delimited_field(rest) else {
            open.pop();
            continue;
        };
        let Some(inner) = message.field(tag) else {
            strings += 1;
            ensure!(
                strings <= MAX_STRINGS,
                "it has more than {MAX_STRINGS} names and lists"
            );
            continue;
        };
        let graphs = *graphs + usize::from(inner == Message::Graph);
        ensure!(
            graphs <= 1 + MAX_SUBGRAPH_DEPTH,
            "its subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep"
        );
        messages += 1;
        if open.len() <= DECODED_DEPTH {
            open.push((inner, contents, graphs));
        }
    }
    ensure!(
        messages <= MAX_MESSAGES,
        "it has more than {MAX_MESSAGES} nodes, attributes, tensors and types"
    );
    Ok(())
}

/// Takes the next field that has a length, with its tag, from the start of `rest`.
fn next_delimited_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    loop {
        match decode_key(rest).ok()? {
            (tag, WireType::LengthDelimited) => {
                let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
                return Some((tag, rest.split_off(..length)?));
            }
            (_, WireType::Varint) => _ = decode_varint(rest).ok()?,
            (_, WireType::ThirtyTwoBit) => _ = rest.split_off(..4)?,
            (_, WireType::SixtyFourBit) => _ = rest.split_off(..8)?,
            // The decoder skips a group; counting its fields too errs on the safe side.
            (_, WireType::StartGroup | WireType::EndGroup) => {}
        }
    }
}
