//! The API server's framing of protobuf: envelopes, lists read item by item, and watch streams.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;

use super::{Encoded, Frame, MAX_OBJECT_LEN, malformed};
use crate::Failure;

const MAGIC: &[u8] = b"k8s\0";

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    object: Bytes,
}

fn open_envelope(mut body: Bytes) -> Result<Bytes, Failure> {
    if !body.starts_with(MAGIC) {
        return Err(malformed("it is not protobuf"));
    }
    body.advance(MAGIC.len());
    Ok(Envelope::decode(body).map_err(malformed)?.object)
}

pub fn decode<M: Message + Default>(body: &[u8]) -> Result<M, Failure> {
    M::decode(open_envelope(Bytes::copy_from_slice(body))?).map_err(malformed)
}

/// Reads a list as it arrives, holding one item at a time.
#[derive(Default)]
pub struct ListReader {
    buffer: BytesMut,
    place: Place,
    metadata: Option<api::ListMeta>,
}

#[derive(Default, PartialEq)]
enum Place {
    #[default]
    Start,
    Envelope,
    /// Within the list, of which this many bytes remain.
    List(usize),
    End,
}

impl ListReader {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next item, if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let (list_in_envelope, metadata_in_list, item_in_list) = (2, 1, 2);
        loop {
            match self.place {
                Place::Start if self.buffer.len() < MAGIC.len() => return Ok(None),
                Place::Start if self.buffer.split_to(MAGIC.len()) != MAGIC => {
                    return Err(malformed("it is not protobuf"));
                }
                Place::Start => self.place = Place::Envelope,
                Place::List(0) => self.place = Place::End,
                _ => {}
            }
            let Some(FieldStart { number, header_len, len }) = field_start(&self.buffer)? else {
                return Ok(None);
            };
            if self.place == Place::Envelope && number == list_in_envelope {
                self.buffer.advance(header_len);
                self.place = Place::List(len);
                continue;
            }
            let Some(value) = take_frame(&mut self.buffer, header_len, len)? else { return Ok(None) };
            if let Place::List(remaining) = &mut self.place {
                *remaining = remaining
                    .checked_sub(header_len + len)
                    .ok_or_else(|| malformed("an item overruns the list"))?;
                if number == item_in_list {
                    return Ok(Some(value));
                } else if number == metadata_in_list {
                    self.metadata = Some(api::ListMeta::decode(value).map_err(malformed)?);
                }
            }
        }
    }

    /// The list's metadata. A list that was cut short is an error, never a shorter list.
    pub fn finish(self) -> Result<api::ListMeta, Failure> {
        let metadata = self.metadata.filter(|it| self.place == Place::End && !it.resource_version.is_empty());
        metadata.ok_or_else(|| malformed("the list is incomplete"))
    }
}

struct FieldStart {
    number: u64,
    header_len: usize,
    len: usize,
}

/// The start of a length-delimited field, which is the only kind in envelopes and lists.
fn field_start(buffer: &[u8]) -> Result<Option<FieldStart>, Failure> {
    let mut rest = buffer;
    let mut varint = || {
        let is_cut_short = rest.len() < 10 && rest.iter().all(|byte| byte & 0x80 != 0);
        (!is_cut_short).then(|| prost::decode_length_delimiter(&mut rest)).transpose().map_err(malformed)
    };
    let Some(key) = varint()? else { return Ok(None) };
    if key & 0x7 != 2 {
        return Err(malformed("a list has a field of an unknown form"));
    }
    let Some(len) = varint()? else { return Ok(None) };
    Ok(Some(FieldStart { number: key as u64 >> 3, header_len: buffer.len() - rest.len(), len }))
}

fn take_frame(buffer: &mut BytesMut, header_len: usize, len: usize) -> Result<Option<Bytes>, Failure> {
    if len > MAX_OBJECT_LEN {
        return Err(malformed(format!(
            "it announces an object of {len} bytes, and the limit is {MAX_OBJECT_LEN}"
        )));
    }
    if buffer.len() < header_len + len {
        return Ok(None);
    }
    buffer.advance(header_len);
    Ok(Some(buffer.split_to(len).freeze()))
}

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(message, required, tag = "2")]
    object: Embedded,
}

#[derive(Message)]
struct Embedded {
    #[prost(bytes = "bytes", tag = "1")]
    envelope: Bytes,
}

/// Reads a watch as it arrives.
#[derive(Default)]
pub struct WatchReader {
    buffer: BytesMut,
}

impl WatchReader {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next event, if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Frame>, Failure> {
        let Some(len) = self.buffer.first_chunk().map(|len| u32::from_be_bytes(*len)) else {
            return Ok(None);
        };
        let Some(frame) = take_frame(&mut self.buffer, 4, len as usize)? else { return Ok(None) };
        let event = WatchEvent::decode(frame).map_err(malformed)?;
        Frame::new(&event.kind, Encoded::Protobuf(open_envelope(event.object.envelope)?)).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let (mut reader, mut items) = (ListReader::default(), Vec::new());
        for chunk in body.chunks(chunk_len) {
            reader.push(chunk);
            while let Some(item) = reader.next()? {
                items.push(item.to_vec());
            }
        }
        Ok((items, reader.finish()?.resource_version))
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
    fn a_list_that_is_cut_short_is_never_taken_for_a_shorter_one() {
        let body = list_of(&[vec![1; 3], vec![2; 200]]);
        let trailer_len = 4;
        for len in 0..body.len() - trailer_len {
            assert!(read_list(&body[..len], 7).is_err(), "{len} bytes");
        }
    }

    #[test]
    fn an_oversized_object_is_refused_before_it_arrives() {
        let mut reader = WatchReader::default();
        reader.push(&u32::MAX.to_be_bytes());
        assert!(reader.next().unwrap_err().to_string().contains("the limit is"));
    }

    #[test]
    fn an_error_event_becomes_its_status() {
        let status = api::Status { code: 410, message: "too old".into(), ..api::Status::default() };
        let event = [field(1, b"ERROR"), field(2, &field(1, &enveloped(&status.encode_to_vec())))].concat();
        let mut reader = WatchReader::default();
        reader.push(&(event.len() as u32).to_be_bytes());
        assert_eq!(reader.next().unwrap(), None);
        reader.push(&event);
        assert_eq!(reader.next().unwrap_err().code(), Some(410));
    }
}
