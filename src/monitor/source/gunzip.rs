//! Reads text of which any parts are gzipped, as `cat night.jsonl.gz day.jsonl` makes it.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

/// JSON never holds the first of these bytes, so it can only start a compressed part.
const MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct Gunzip<R>(Option<Member<R>>);

enum Member<R> {
    Plain(R),
    Gzip(Box<GzDecoder<R>>),
}

impl<R: BufRead> Gunzip<R> {
    pub fn new(input: R) -> Self {
        Self(Some(Member::Plain(input)))
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(part) = self.0.as_mut().filter(|_| !buffer.is_empty()) {
            match part {
                Member::Gzip(decoder) => match decoder.read(buffer)? {
                    0 => {}
                    length => return Ok(length),
                },
                Member::Plain(input) => {
                    let ahead = input.fill_buf()?;
                    // The input's buffer may end between the two bytes.
                    if !ahead.starts_with(&MAGIC) && ahead != &MAGIC[..1] {
                        let rest = ahead.iter().take(buffer.len()).skip(1);
                        let length = 1 + rest.take_while(|&&byte| byte != MAGIC[0]).count();
                        return input.read(&mut buffer[..length]);
                    }
                }
            }
            self.0 = self.0.take().map(|part| match part {
                Member::Plain(input) => Member::Gzip(Box::new(GzDecoder::new(input))),
                Member::Gzip(decoder) => Member::Plain(decoder.into_inner()),
            });
        }
        Ok(0)
    }
}
