//! Enums whose variants have fixed names in JSON and in the ledger.

/// Defines an enum with a name for each variant. Any other name is kept in `Other`, so that
/// a record from a newer release, or a name from the catalog, is read and written back unchanged.
macro_rules! named_enum {
    ($(#[$meta:meta])* pub enum $type:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $type {
            $($variant,)*
            Other(String),
        }

        impl $type {
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Other(name) => name,
                }
            }
        }

        impl std::str::FromStr for $type {
            type Err = std::convert::Infallible;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                Ok(match name {
                    $($name => Self::$variant,)*
                    other => Self::Other(other.into()),
                })
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        $crate::util::serde_as_text!($type);
    };
}

pub(crate) use named_enum;
