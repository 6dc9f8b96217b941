//! Texts that are much alike, each kept as its difference from one that came before.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use zstd::bulk::{Compressor, Decompressor};

/// A text that shrinks by less becomes the model for the next ones.
const LEAST_GAIN: usize = 3;

pub struct Packed {
    model: Arc<str>,
    /// And the length of the whole. None for the model itself.
    difference: Option<(Box<[u8]>, usize)>,
}

impl Packed {
    pub fn new(family: &str, text: &str) -> Self {
        static MODELS: Mutex<BTreeMap<String, Arc<str>>> = Mutex::new(BTreeMap::new());
        let mut models = MODELS.lock();
        let model = models.entry(family.into()).or_default();
        let difference = Compressor::with_dictionary(1, model.as_bytes())
            .and_then(|mut compressor| compressor.compress(text.as_bytes()))
            .ok()
            .filter(|bytes| bytes.len() * LEAST_GAIN < text.len());
        if difference.is_none() {
            *model = text.into();
        }
        Self { model: model.clone(), difference: difference.map(|bytes| (bytes.as_slice().into(), text.len())) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let Some((difference, length)) = &self.difference else { return self.model.as_bytes().into() };
        Decompressor::with_dictionary(self.model.as_bytes())
            .and_then(|mut decompressor| decompressor.decompress(difference, *length))
            .expect("zstd reads what it wrote")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_text_comes_back_whatever_follows_it(stem in ".{0,300}", ends in prop::collection::vec(".{0,200}", 1..8)) {
            let texts: Vec<_> = ends.iter().map(|end| format!("{stem}{end}")).collect();
            let packed: Vec<_> = texts.iter().map(|text| Packed::new("any", text)).collect();
            for (text, packed) in texts.iter().zip(packed) {
                prop_assert_eq!(packed.bytes(), text.as_bytes());
            }
        }
    }

    #[test]
    fn a_text_like_the_last_takes_little_room() {
        let stem: String = (0..200u32).map(|number| format!("{:x}", number.wrapping_mul(2_654_435_761))).collect();
        let [first, second] = ["one", "two"].map(|name| Packed::new("alike", &format!("{name}{stem}")));
        assert!(Arc::ptr_eq(&first.model, &second.model));
        assert!(second.difference.unwrap().0.len() < 40);
    }
}
