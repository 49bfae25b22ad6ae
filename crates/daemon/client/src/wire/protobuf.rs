//! Splits lists and watches in Kubernetes' protobuf encoding into objects, as their bytes arrive.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;

use super::object::{Encoded, Encoding, MAX_OBJECT_LEN, WatchEvent};
use crate::Failure;

const MAGIC: &[u8] = b"k8s\0";
// The numbers of an envelope's object, and of a list's two fields.
const OBJECT_FIELD: u64 = 2;
const METADATA_FIELD: u64 = 1;
const ITEM_FIELD: u64 = 2;

/// Kubernetes' `runtime.Unknown`, which wraps every object and list, and follows [`MAGIC`].
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    object: Bytes,
}

fn open_envelope(body: Bytes) -> Result<Bytes, Failure> {
    let payload = body.strip_prefix(MAGIC).ok_or_else(|| Failure::malformed("it is not protobuf"))?;
    Ok(Envelope::decode(body.slice_ref(payload)).map_err(Failure::malformed)?.object)
}

/// Decodes a whole body that holds one object.
pub fn decode<M: Message + Default>(body: &[u8]) -> Result<M, Failure> {
    M::decode(open_envelope(Bytes::copy_from_slice(body))?).map_err(Failure::malformed)
}

/// The position in a list that is being read.
#[derive(Default)]
pub struct ListParser {
    state: State,
    metadata: Option<api::ListMeta>,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Start,
    Envelope,
    /// Within the list, of which this many bytes remain.
    List(usize),
    End,
}

impl ListParser {
    /// Takes the next item from `buffer`, if all of it has arrived.
    pub fn next(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, Failure> {
        loop {
            match self.state {
                State::Start if buffer.len() < MAGIC.len() => return Ok(None),
                State::Start if buffer.split_to(MAGIC.len()) != MAGIC => {
                    return Err(Failure::malformed("it is not protobuf"));
                }
                State::Start => self.state = State::Envelope,
                State::List(0) => self.state = State::End,
                _ => {}
            }
            let Some(FieldHeader { number, header_len, len }) = field_header(buffer)? else {
                return Ok(None);
            };
            if self.state == State::Envelope && number == OBJECT_FIELD {
                buffer.advance(header_len);
                self.state = State::List(len);
                continue;
            }
            let Some(value) = take_frame(buffer, header_len, len)? else { return Ok(None) };
            if let State::List(remaining) = &mut self.state {
                *remaining = remaining
                    .checked_sub(header_len + len)
                    .ok_or_else(|| Failure::malformed("an item overruns the list"))?;
                if number == ITEM_FIELD {
                    return Ok(Some(value));
                } else if number == METADATA_FIELD {
                    self.metadata = Some(api::ListMeta::decode(value).map_err(Failure::malformed)?);
                }
            }
        }
    }

    /// The list's metadata, if the whole list has arrived.
    pub fn finish(self) -> Option<api::ListMeta> {
        self.metadata.filter(|_| self.state == State::End)
    }
}

struct FieldHeader {
    number: u64,
    header_len: usize,
    len: usize,
}

/// Parses the key and length of the field that starts `buffer`, if they have arrived. Envelopes and lists have only
/// length-delimited fields.
fn field_header(buffer: &[u8]) -> Result<Option<FieldHeader>, Failure> {
    let mut rest = buffer;
    let mut varint = || {
        let is_truncated = rest.len() < 10 && rest.iter().all(|byte| byte & 0x80 != 0);
        (!is_truncated)
            .then(|| prost::decode_length_delimiter(&mut rest))
            .transpose()
            .map_err(Failure::malformed)
    };
    let Some(key) = varint()? else { return Ok(None) };
    if key & 0x7 != 2 {
        return Err(Failure::malformed("a list has a field of an unknown form"));
    }
    let Some(len) = varint()? else { return Ok(None) };
    Ok(Some(FieldHeader { number: key as u64 >> 3, header_len: buffer.len() - rest.len(), len }))
}

/// Takes `len` bytes that follow a header, if all of them have arrived.
fn take_frame(buffer: &mut BytesMut, header_len: usize, len: usize) -> Result<Option<Bytes>, Failure> {
    if len > MAX_OBJECT_LEN {
        return Err(Failure::Malformed(format!("an object has {len} bytes; the limit is {MAX_OBJECT_LEN}")));
    }
    if buffer.len() < header_len + len {
        return Ok(None);
    }
    buffer.advance(header_len);
    Ok(Some(buffer.split_to(len).freeze()))
}

#[derive(Message)]
struct RawEvent {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(message, required, tag = "2")]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = "1")]
    envelope: Bytes,
}

/// Takes the next watch event from `buffer`, if all of it has arrived. Each event follows its length, in four bytes.
pub fn next_event(buffer: &mut BytesMut) -> Result<Option<WatchEvent>, Failure> {
    let Some(len) = buffer.first_chunk().map(|len| u32::from_be_bytes(*len)) else { return Ok(None) };
    let Some(frame) = take_frame(buffer, 4, len as usize)? else { return Ok(None) };
    let event = RawEvent::decode(frame).map_err(Failure::malformed)?;
    WatchEvent::new(&event.kind, Encoded(Encoding::Protobuf, open_envelope(event.object.envelope)?)).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Reader;

    fn field(number: u8, value: &[u8]) -> Vec<u8> {
        let mut bytes = vec![number << 3 | 2];
        prost::encode_length_delimiter(value.len(), &mut bytes).unwrap();
        [&bytes, value].concat()
    }

    fn enveloped(object: &[u8]) -> Vec<u8> {
        [MAGIC, &field(1, b"type"), &field(2, object), &field(3, b""), &field(4, b"")].concat()
    }

    fn list_of(items: &[Vec<u8>]) -> Vec<u8> {
        let items: Vec<_> = items.iter().flat_map(|item| field(2, item)).collect();
        enveloped(&[field(1, &field(2, b"42")), items].concat())
    }

    fn read_list(body: &[u8], chunk_len: usize) -> Result<(Vec<Vec<u8>>, String), Failure> {
        let (mut reader, mut items) = (Reader::new(Encoding::Protobuf), Vec::new());
        for chunk in body.chunks(chunk_len) {
            reader.push(chunk);
            while let Some(item) = reader.next_item()? {
                items.push(item.1.to_vec());
            }
        }
        Ok((items, reader.finish_list()?.resource_version))
    }

    #[test]
    fn a_list_reads_the_same_however_it_is_split() {
        for items in [vec![], vec![vec![1; 3], vec![], vec![0x80; 300]]] {
            let body = list_of(&items);
            for chunk_len in 1..=body.len() {
                assert_eq!(read_list(&body, chunk_len).unwrap(), (items.clone(), "42".to_owned()));
            }
        }
    }

    #[test]
    fn a_truncated_list_is_an_error() {
        let body = list_of(&[vec![1; 3], vec![2; 200]]);
        let trailer_len = 4;
        for len in 0..body.len() - trailer_len {
            assert!(read_list(&body[..len], 7).is_err(), "{len} bytes");
        }
    }

    #[test]
    fn an_oversized_object_is_refused_before_it_arrives() {
        let mut reader = Reader::new(Encoding::Protobuf);
        reader.push(&u32::MAX.to_be_bytes());
        assert!(reader.next_event().unwrap_err().to_string().contains("the limit is"));
    }

    #[test]
    fn an_error_event_becomes_its_status() {
        let status = api::Status { code: 410, message: "too old".into(), ..api::Status::default() };
        let event = [field(1, b"ERROR"), field(2, &field(1, &enveloped(&status.encode_to_vec())))].concat();
        let mut reader = Reader::new(Encoding::Protobuf);
        reader.push(&(event.len() as u32).to_be_bytes());
        assert_eq!(reader.next_event().unwrap(), None);
        reader.push(&event);
        assert_eq!(reader.next_event().unwrap_err().code(), Some(410));
    }
}
