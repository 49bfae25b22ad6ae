//! Lists and watches in JSON, read value by value as they arrive.

use bytes::{Buf, Bytes, BytesMut};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Encoded, Frame, MAX_OBJECT_LEN, malformed};
use crate::Failure;

/// Go writes an empty list or time as `null`, and reads that as absent.
pub fn decode<M: DeserializeOwned>(object: &[u8]) -> serde_json::Result<M> {
    fn remove_nulls(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(remove_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(remove_nulls),
            _ => {}
        }
    }
    let mut value = serde_json::from_str(&String::from_utf8_lossy(object))?;
    remove_nulls(&mut value);
    serde_json::from_value(value)
}

/// Takes the value at the start of `buffer`, if all of it has arrived.
fn take_value(buffer: &mut BytesMut) -> Result<Option<Bytes>, Failure> {
    // A number that is cut short would pass for a whole one, or for a syntax error.
    let settled =
        buffer.iter().rposition(|byte| !b"0123456789+-.eE".contains(byte)).map_or(0, |last| last + 1);
    let mut values = serde_json::Deserializer::from_slice(&buffer[..settled]).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => {
            let len = values.byte_offset();
            Ok(Some(buffer.split_to(len).freeze()))
        }
        Some(Err(error)) if !error.is_eof() => Err(malformed(format!("it is not JSON: {error}"))),
        _ if buffer.len() > MAX_OBJECT_LEN => {
            Err(malformed(format!("an object is too long, since the limit is {MAX_OBJECT_LEN} bytes")))
        }
        _ => Ok(None),
    }
}

#[derive(Default)]
pub struct ListReader {
    buffer: BytesMut,
    place: Place,
    /// The name of the field that is being read.
    key: String,
    metadata: Option<api::ListMeta>,
    has_items: bool,
}

/// What comes next.
#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Start,
    Key,
    Colon,
    Value,
    Item,
    End,
}

impl ListReader {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next item, if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(&byte) = self.buffer.first() {
            self.place = match (self.place, byte) {
                (place, _) if byte.is_ascii_whitespace() => place,
                (Place::Start, b'{') | (Place::Key, b',') | (Place::Item, b']') => Place::Key,
                (Place::Key, b'}') => Place::End,
                (Place::Colon, b':') => Place::Value,
                (Place::Value, b'[') if self.key == "items" => Place::Item,
                (Place::Item, b',') => Place::Item,
                (Place::Item, _) => return take_value(&mut self.buffer),
                (Place::Key | Place::Value, _) => {
                    let Some(value) = take_value(&mut self.buffer)? else { return Ok(None) };
                    self.note(&value).map_err(malformed)?;
                    continue;
                }
                _ => return Err(malformed("it is not a list in JSON")),
            };
            self.buffer.advance(1);
        }
        Ok(None)
    }

    /// Takes in a key of the list, or the value that follows one.
    fn note(&mut self, value: &[u8]) -> serde_json::Result<()> {
        if self.place == Place::Key {
            (self.key, self.place) = (serde_json::from_slice(value)?, Place::Colon);
            self.has_items |= self.key == "items";
            return Ok(());
        }
        match self.key.as_str() {
            "metadata" => self.metadata = Some(decode(value)?),
            // Only `null` can stand for the array.
            "items" => serde_json::from_slice(value)?,
            _ => {}
        }
        self.place = Place::Key;
        Ok(())
    }

    /// The list's metadata. Neither a list that was cut short nor any other object passes for an empty list.
    pub fn finish(self) -> Result<api::ListMeta, Failure> {
        let is_whole = self.place == Place::End && self.has_items;
        let metadata = self.metadata.filter(|it| is_whole && !it.resource_version.is_empty());
        metadata.ok_or_else(|| malformed("the list is incomplete"))
    }
}

#[derive(Default)]
pub struct WatchReader {
    buffer: BytesMut,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl WatchReader {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next event, if all of it has arrived.
    pub fn next(&mut self) -> Result<Option<Frame>, Failure> {
        let Some(event) = take_value(&mut self.buffer)? else { return Ok(None) };
        let text = String::from_utf8_lossy(&event);
        let event: WatchEvent<'_> = serde_json::from_str(&text).map_err(malformed)?;
        Frame::new(&event.r#type, Encoded::Json(event.object.get().to_owned().into())).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_list(body: &[u8], chunk_len: usize) -> Result<(Vec<String>, String), Failure> {
        let (mut reader, mut names) = (ListReader::default(), Vec::new());
        for chunk in body.chunks(chunk_len) {
            reader.push(chunk);
            while let Some(item) = reader.next()? {
                names.push(decode::<api::EndpointSlice>(&item).unwrap().metadata.name);
            }
        }
        Ok((names, reader.finish()?.resource_version))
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
    fn nothing_else_is_taken_for_a_shorter_or_an_empty_list() {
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
            let (mut reader, mut seen) = (WatchReader::default(), Vec::new());
            for chunk in stream.chunks(chunk_len) {
                reader.push(chunk);
                seen.extend(std::iter::from_fn(|| reader.next().transpose()));
            }
            let [Ok(Frame::Deleted(object)), Err(failure)] = &seen[..] else { panic!("{seen:?}") };
            assert_eq!((object.names().unwrap().name.as_str(), failure.code()), ("a", Some(410)));
        }
    }

    #[test]
    fn an_endless_object_is_refused() {
        let mut reader = WatchReader::default();
        reader.push(&[b"{\"a\":\"".as_slice(), &vec![b'x'; MAX_OBJECT_LEN]].concat());
        assert!(reader.next().unwrap_err().to_string().contains("the limit is"));
    }
}
