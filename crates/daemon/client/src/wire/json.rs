//! Splits lists and watches in JSON into objects, as their bytes arrive.

use bytes::{Buf, Bytes, BytesMut};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::object::{Encoded, Encoding, MAX_OBJECT_LEN, WatchEvent, decode_json};
use crate::Failure;

/// Takes the value at the start of `buffer`, if all of it has arrived.
fn take_value(buffer: &mut BytesMut) -> Result<Option<Bytes>, Failure> {
    // A number at the end of the buffer may be incomplete. It would parse as a smaller number or as a syntax error,
    // so it is left for later.
    let complete_len =
        buffer.iter().rposition(|byte| !b"0123456789+-.eE".contains(byte)).map_or(0, |last| last + 1);
    let mut values = serde_json::Deserializer::from_slice(&buffer[..complete_len]).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => {
            let len = values.byte_offset();
            Ok(Some(buffer.split_to(len).freeze()))
        }
        Some(Err(error)) if !error.is_eof() => Err(Failure::Malformed(format!("it is not JSON: {error}"))),
        _ if buffer.len() > MAX_OBJECT_LEN => {
            Err(Failure::Malformed(format!("an object is too long; the limit is {MAX_OBJECT_LEN} bytes")))
        }
        _ => Ok(None),
    }
}

/// The position in a list that is being read.
#[derive(Default)]
pub struct ListParser {
    state: State,
    /// The name of the field that is being read.
    key: String,
    metadata: Option<api::ListMeta>,
    has_items: bool,
}

/// What the parser expects next.
#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Start,
    Key,
    Colon,
    Value,
    Item,
    End,
}

impl ListParser {
    /// Takes the next item from `buffer`, if all of it has arrived.
    pub fn next(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, Failure> {
        while let Some(&byte) = buffer.first() {
            self.state = match (self.state, byte) {
                (state, _) if byte.is_ascii_whitespace() => state,
                (State::Start, b'{') | (State::Key, b',') | (State::Item, b']') => State::Key,
                (State::Key, b'}') => State::End,
                (State::Colon, b':') => State::Value,
                (State::Value, b'[') if self.key == "items" => State::Item,
                (State::Item, b',') => State::Item,
                (State::Item, _) => return take_value(buffer),
                (State::Key | State::Value, _) => {
                    let Some(value) = take_value(buffer)? else { return Ok(None) };
                    self.read_field(&value).map_err(Failure::malformed)?;
                    continue;
                }
                _ => return Err(Failure::malformed("it is not a list in JSON")),
            };
            buffer.advance(1);
        }
        Ok(None)
    }

    /// Handles a key of the list object, or the value that follows a key.
    fn read_field(&mut self, value: &[u8]) -> serde_json::Result<()> {
        if self.state == State::Key {
            (self.key, self.state) = (serde_json::from_slice(value)?, State::Colon);
            self.has_items |= self.key == "items";
            return Ok(());
        }
        match self.key.as_str() {
            "metadata" => self.metadata = Some(decode_json(value)?),
            // `next` handles an array, so the only valid value here is `null`.
            "items" => serde_json::from_slice(value)?,
            _ => {}
        }
        self.state = State::Key;
        Ok(())
    }

    /// The list's metadata, if the whole list has arrived. An object without `items` is not a list.
    pub fn finish(self) -> Option<api::ListMeta> {
        self.metadata.filter(|_| self.state == State::End && self.has_items)
    }
}

#[derive(Deserialize)]
struct RawEvent<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// Takes the next watch event from `buffer`, if all of it has arrived.
pub fn next_event(buffer: &mut BytesMut) -> Result<Option<WatchEvent>, Failure> {
    let Some(event) = take_value(buffer)? else { return Ok(None) };
    let text = String::from_utf8_lossy(&event);
    let event: RawEvent<'_> = serde_json::from_str(&text).map_err(Failure::malformed)?;
    WatchEvent::new(&event.r#type, Encoded(Encoding::Json, event.object.get().to_owned().into())).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Reader;

    fn read_list(body: &[u8], chunk_len: usize) -> Result<(Vec<String>, String), Failure> {
        let (mut reader, mut names) = (Reader::new(Encoding::Json), Vec::new());
        for chunk in body.chunks(chunk_len) {
            reader.push(chunk);
            while let Some(item) = reader.next_item()? {
                names.push(item.decode::<api::EndpointSlice>().unwrap().metadata.name);
            }
        }
        Ok((names, reader.finish_list()?.resource_version))
    }

    const LIST: &[u8] = br#"{ "count": -12.5e+3, "fine": true, "other": ["items"], "items" : [
        {"metadata": {"name": "a\"]}\u00e9", "creationTimestamp": null}, "endpoints": null, "n": [-1.5e3, false]},
        {"metadata": {"name": "b"}, "ports": [{"port": 80, "name": null}]} ],
        "metadata": {"resourceVersion": "42", "continue": null}}"#;

    #[test]
    fn a_list_reads_the_same_however_it_is_split() {
        for chunk_len in 1..=LIST.len() {
            assert_eq!(read_list(LIST, chunk_len).unwrap(), (vec!["a\"]}é".into(), "b".into()], "42".into()));
        }
        for items in ["[]", "null"] {
            let empty = format!(r#"{{"metadata":{{"resourceVersion":"7"}},"items":{items}}}"#) + "\n";
            assert_eq!(read_list(empty.as_bytes(), 3).unwrap(), (vec![], "7".into()));
        }
    }

    #[test]
    fn a_truncated_list_or_another_object_is_an_error() {
        for len in 0..LIST.len() {
            assert!(read_list(&LIST[..len], 7).is_err(), "{len} bytes");
        }
        let version = r#""metadata":{"resourceVersion":"7"}"#;
        for other in
            ["{}", "[]", "<html>", &format!("{{{version}}}"), &format!(r#"{{{version},"items":{{}}}}"#)]
        {
            assert!(read_list(other.as_bytes(), 7).is_err(), "{other}");
        }
    }

    #[test]
    fn events_are_read_however_they_are_split_and_an_error_becomes_its_status() {
        let stream = b"{\"object\":{\"metadata\":{\"name\":\"a\"},\"odd\":\"\xff\"},\"type\":\"DELETED\"}\n\
            {\n \"type\": \"ERROR\",\n \"object\": {\"code\": 410, \"details\": null}\n}";
        for chunk_len in 1..=stream.len() {
            let (mut reader, mut seen) = (Reader::new(Encoding::Json), Vec::new());
            for chunk in stream.chunks(chunk_len) {
                reader.push(chunk);
                seen.extend(std::iter::from_fn(|| reader.next_event().transpose()));
            }
            let [Ok(WatchEvent::Deleted(object)), Err(failure)] = &seen[..] else { panic!("{seen:?}") };
            assert_eq!((object.names().unwrap().name.as_str(), failure.code()), ("a", Some(410)));
        }
    }

    #[test]
    fn an_endless_object_is_refused() {
        let mut reader = Reader::new(Encoding::Json);
        reader.push(&[b"{\"a\":\"".as_slice(), &vec![b'x'; MAX_OBJECT_LEN]].concat());
        assert!(reader.next_event().unwrap_err().to_string().contains("the limit is"));
    }
}
