//! Changes one field of a protobuf message and keeps the lengths around it right.
//!
//! Changing bytes blindly mostly breaks a length, and then the input ends in the decoder. There is
//! no schema here: bytes that parse as a message are taken for one.

use fastrand::Rng;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::awkward_number;

#[derive(Clone)]
struct Field {
    number: u32,
    wire_type: WireType,
    /// As encoded, without the length.
    payload: Vec<u8>,
}

/// `message` with one change, or `None` if it is no message. Strings and packed data are left to
/// `mutate_bytes`.
pub fn mutate(
    message: &[u8],
    rng: &mut Rng,
    mutate_bytes: &dyn Fn(&mut Vec<u8>),
) -> Option<Vec<u8>> {
    let mut fields = decode(message)?;
    // Longer fields hold more that can be changed.
    let tickets = fields
        .iter()
        .enumerate()
        .flat_map(|(at, field)| vec![at; 1 + field.payload.len().isqrt()]);
    let chosen = rng.choice(tickets.collect::<Vec<_>>())?;
    let other = rng.usize(..fields.len());
    let field = &mut fields[chosen];
    match (rng.u8(..32), field.wire_type) {
        (0, _) => _ = fields.remove(chosen),
        (1, _) => fields.insert(other, fields[chosen].clone()),
        (2, _) => fields[chosen] = fields[other].clone(),
        (_, WireType::Varint) => {
            field.payload.clear();
            encode_varint(awkward_number(rng) as u64, &mut field.payload);
        }
        (_, WireType::LengthDelimited) => match mutate(&field.payload, rng, mutate_bytes) {
            Some(inner) => field.payload = inner,
            None => mutate_bytes(&mut field.payload),
        },
        _ => {
            let floats = [f32::NAN, f32::INFINITY, 0.3, awkward_number(rng) as f32];
            field.payload = rng.choice(floats)?.to_le_bytes().into();
        }
    }
    Some(encode(&fields))
}

fn decode(mut rest: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (number, wire_type) = decode_key(&mut rest).ok()?;
        let length = match wire_type {
            WireType::Varint => 1 + rest.iter().position(|byte| byte & 0x80 == 0)?,
            WireType::ThirtyTwoBit => 4,
            WireType::LengthDelimited => decode_varint(&mut rest).ok()? as usize,
            // ONNX has no fields of the other types.
            _ => return None,
        };
        fields.push(Field {
            number,
            wire_type,
            payload: rest.split_off(..length)?.to_vec(),
        });
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut message = Vec::new();
    for field in fields {
        encode_key(field.number, field.wire_type, &mut message);
        if field.wire_type == WireType::LengthDelimited {
            encode_varint(field.payload.len() as u64, &mut message);
        }
        message.extend(&field.payload);
    }
    message
}
