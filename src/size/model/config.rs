//! Looks up the keys of a model's configuration. Each family of models has its own names and defaults.

use serde_json::{Map, Value};

use super::{LARGEST_DIMENSION, Unknown};
use crate::catalog::sizing::Family;
use crate::util::text;

/// A model's configuration, or that of one of its layers.
#[derive(Clone)]
pub struct Config<'a> {
    /// The places that are searched, in order. The family's defaults are last.
    sections: Vec<&'a Map<String, Value>>,
    pub architecture: Option<&'a str>,
    is_known: bool,
    /// Which value to take from a list that has one for each layer.
    pub layer: usize,
}

impl<'a> Config<'a> {
    pub fn new(sections: &[&'a Value], architecture: Option<&'a str>, all: &'a [Family]) -> Self {
        let is_its = |family: &&Family| architecture.is_some_and(|name| family.types.has(name));
        let defaults: Vec<_> =
            all.iter().rev().filter(is_its).map(|family| &family.defaults).collect();
        let is_known = !defaults.is_empty();
        let sections =
            sections.iter().filter_map(|section| section.as_object()).chain(defaults).collect();
        Self { sections, architecture, is_known, layer: 0 }
    }

    pub fn of_layer(&self, layer: usize) -> Self {
        let mut config = Self { layer, ..self.clone() };
        let mut changes = self.get(&["per_layer_config"]).as_object().into_iter().flatten();
        let own = changes.find(|(key, _)| key.parse() == Ok(layer));
        config.sections.splice(..0, own.and_then(|(_, own)| own.as_object()));
        config
    }

    /// Says so if the catalog does not list the architecture.
    pub fn unknown(&self) -> Option<Unknown> {
        let named = |name| Unknown::Architecture(text::excerpt(name));
        (!self.is_known).then(|| self.architecture.map_or(Unknown::NoArchitecture, named))
    }

    /// Adds to an error that the architecture is not known, which is then its likely cause.
    pub fn explain(&self, why: String) -> String {
        match self.unknown() {
            Some(Unknown::Architecture(name)) => {
                format!("the architecture `{name}` is not known, and {why}")
            }
            _ => why,
        }
    }

    /// The value of the first of these keys. A null turns the family's default off.
    pub fn get(&self, keys: &[&str]) -> &'a Value {
        let in_section = |section: &&'a Map<String, Value>| {
            keys.iter().filter_map(|key| section.get(*key)).min_by_key(|value| value.is_null())
        };
        self.sections.iter().find_map(in_section).unwrap_or(&Value::Null)
    }

    /// The value, or this layer's item if it is a list.
    pub fn own(&self, keys: &[&str]) -> &'a Value {
        let value = self.get(keys);
        if value.is_array() { &value[self.layer] } else { value }
    }

    /// A number that may be zero.
    pub fn count(&self, keys: &[&str]) -> Option<f64> {
        self.own(keys).as_f64().filter(|size| (0.0..=LARGEST_DIMENSION).contains(size))
    }

    /// A number that is a possible size.
    pub fn size(&self, keys: &[&str]) -> Option<f64> {
        self.count(keys).filter(|size| *size >= 1.0)
    }

    pub fn required(&self, keys: &[&str]) -> Result<f64, String> {
        self.size(keys).ok_or_else(|| format!("it has no usable `{}`", keys[0]))
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(&[key]).as_bool()
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.flag(key) == Some(true)
    }

    /// Whether a list of layer numbers has this layer. `None` if there is no list.
    pub fn is_listed(&self, keys: &[&str]) -> Option<bool> {
        Some(self.get(keys).as_array()?.contains(&self.layer.into()))
    }

    /// Whether this layer is the last of a group, where the key gives the length of a group.
    pub fn ends_group(&self, keys: &[&str]) -> Option<bool> {
        Some(
            (self.layer + 1)
                .is_multiple_of(self.get(keys).as_u64().filter(|length| *length > 0)? as usize),
        )
    }

    /// Whether this layer is at the given offset in a repeated group.
    pub fn is_at(&self, period: &str, offset: &str) -> Option<bool> {
        Some(self.layer as f64 % self.size(&[period])? == self.count(&[offset]).unwrap_or(0.0))
    }

    pub fn heads(&self) -> Result<f64, String> {
        self.size(&["num_attention_heads_per_layer"]).map_or_else(
            || self.required(&["num_attention_heads", "n_head", "n_heads", "num_heads"]),
            Ok,
        )
    }
}
