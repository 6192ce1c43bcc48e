//! Reads the URL of an input.

const FORMS: &str =
    "write s3://BUCKET/KEY, hf://OWNER/MODEL[@REV], hf://datasets/OWNER/NAME[@REV] or https://…";

/// Where an input is.
#[derive(Debug, PartialEq)]
pub enum Address {
    Bucket { name: String, key: String },
    Hub(HubRepository),
    Web,
}

/// A model or dataset on Hugging Face, or a part of one.
#[derive(Debug, PartialEq)]
pub struct HubRepository {
    pub is_dataset: bool,
    /// `OWNER/NAME`
    pub name: String,
    pub revision: String,
    /// A file, folder or glob. Empty takes every file.
    pub part: String,
}

impl Address {
    /// The error does not quote the URL, which may hold a secret.
    pub fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let parsed = match scheme.to_lowercase().as_str() {
            "s3" => {
                let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
                is_name(name).then(|| Self::Bucket { name: name.into(), key: key.into() })
            }
            "hf" => HubRepository::parse(rest).map(Self::Hub),
            "http" | "https" => reqwest::Url::parse(url).ok().map(|_| Self::Web),
            _ => None,
        };
        parsed
            .filter(|parsed| *parsed == Self::Web || !rest.contains('?'))
            .ok_or(format!("that is not the URL of an input; {FORMS}"))
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('.')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl HubRepository {
    fn parse(text: &str) -> Option<Self> {
        let dataset = text.strip_prefix("datasets/");
        let (owner, rest) =
            dataset.or(text.strip_prefix("models/")).unwrap_or(text).split_once('/')?;
        let (named, mut part) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, revision) = named.split_once('@').unwrap_or((named, "main"));
        let mut revision = revision.replace("%2F", "/");
        // Pull requests and Parquet conversions are the branches refs/pr/N and refs/convert/NAME.
        if revision == "refs" {
            let mut words = part.splitn(3, '/');
            revision = format!("refs/{}/{}", words.next()?, words.next()?);
            part = words.next().unwrap_or_default();
        }
        (is_name(owner) && is_name(name) && revision.split('/').all(is_name)).then(|| Self {
            is_dataset: dataset.is_some(),
            name: format!("{owner}/{name}"),
            revision,
            part: part.trim_end_matches('/').into(),
        })
    }
}

/// A web address without its query string, login and fragment. Any other is returned as it is.
pub fn without_secrets(url: &str) -> String {
    let web = reqwest::Url::parse(url).ok().filter(|url| url.scheme().starts_with("http"));
    let Some(mut public) = web.filter(|url| {
        url.query().is_some() || url.fragment().is_some() || url.authority().contains('@')
    }) else {
        return url.into();
    };
    public.set_query(None);
    public.set_fragment(None);
    let _ = public.set_username("").and(public.set_password(None));
    public.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read_and_anything_else_is_refused() {
        let hub = |is_dataset, revision: &str, part: &str| {
            Address::Hub(HubRepository {
                is_dataset,
                name: "a/b".into(),
                revision: revision.into(),
                part: part.into(),
            })
        };
        for (url, expected) in [
            ("s3://b/x y/", Address::Bucket { name: "b".into(), key: "x y/".into() }),
            ("hf://a/b/", hub(false, "main", "")),
            ("hf://a/b@v1.0/*.json", hub(false, "v1.0", "*.json")),
            (
                "hf://datasets/a/b@refs/convert/parquet/en/train",
                hub(true, "refs/convert/parquet", "en/train"),
            ),
            ("hf://a/b@refs%2Fpr%2F3", hub(false, "refs/pr/3", "")),
            ("HTTPS://example.com/a?b", Address::Web),
        ] {
            assert_eq!(Address::parse(url), Ok(expected));
        }
        for url in [
            "",
            "data",
            "gs://b/x",
            "s3://",
            "s3://k:s@b/x",
            "s3://b/x?secret",
            "hf://gpt2",
            "hf://a/..",
            "hf://a/b@../x",
            "http://",
        ] {
            assert!(Address::parse(url).is_err(), "{url}");
        }
    }

    #[test]
    fn no_secret_is_left_in_a_web_address() {
        assert_eq!(
            without_secrets("https://me:pass@example.com/a%20b?sig=1#2"),
            "https://example.com/a%20b"
        );
        assert_eq!(without_secrets("http://Example.com"), "http://Example.com");
    }
}
