//! Values that are written the same way in a flag and in a settings file.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Visitor};

use super::Usd;
use super::text::{parse_gigabytes, parse_percent};
use super::time::parse_duration;

/// A serde visitor that parses a settings file's value in the same way as the flag of that name.
pub struct AsTyped<T>(pub PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for AsTyped<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&format!("{number:?}"))
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<T, E> {
        self.visit_str(&flag.to_string())
    }
}

/// Defines a wrapper type that uses one parser for both `FromStr` and `Deserialize`.
macro_rules! typed {
    ($($name:ident($inner:ty) = $parse:expr;)*) => {$(
        /// A value that is written in the same way in a flag and in a file.
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name(pub $inner);

        impl std::str::FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                $parse(text).map(Self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::util::typed::AsTyped(std::marker::PhantomData))
            }
        }
    )*};
}

pub(crate) use typed;

/// Serializes wrappers from `typed!` as text that their parsers read.
macro_rules! written_as {
    ($($name:ty = $write:expr;)*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let write: fn(&Self) -> String = $write;
                serializer.serialize_str(&write(self))
            }
        }
    )*};
}

pub(crate) use written_as;

written_as! {
    Money = |money| money.0.dollars().to_string();
    Span = |span| format!("{}s", span.0.as_secs_f64());
    Gigabytes = |size| size.0.to_string();
    Percent = |share| format!("{}%", share.0);
    Count = |count| count.0.to_string();
}

typed! {
    Money(Usd) = str::parse::<Usd>;
    Span(Duration) = parse_duration;
    Gigabytes(u32) = parse_gigabytes;
    Percent(f64) = parse_percent;
    Count(u32) = |text: &str| text.trim().parse().ok().filter(|count| (1..=1000).contains(count)).ok_or(format!("`{text}` is not a whole number from 1 to 1000"));
    Word(String) = |text: &str| Ok(text.to_owned());
}
