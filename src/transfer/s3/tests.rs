//! The S3 store over a network in memory, and its uploads against a real server.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::try_join_all;
use http::{HeaderMap, Method, StatusCode};
use object_store::client::{
    HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::multipart::MultipartStore;

use super::reply::ErrorReply;
use super::*;
use crate::util::http::Network;
use crate::util::{lock, random_hex};

type Reply = Result<HttpResponse, HttpError>;

/// A network that a function plays.
struct Played<F>(F);

impl<F> std::fmt::Debug for Played<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Played")
    }
}

#[async_trait]
impl<F, R> HttpService for Played<F>
where
    F: Fn(HttpRequest) -> R + Send + Sync + 'static,
    R: Future<Output = Reply> + Send,
{
    async fn call(&self, request: HttpRequest) -> Reply {
        self.0(request).await
    }
}

fn bucket(endpoint: Option<&str>) -> Bucket {
    Bucket {
        name: "results".into(),
        prefix: random_hex(8),
        region: "us-east-1".into(),
        endpoint: endpoint.map(String::from),
        key_id: "test".into(),
        secret: "test-secret-key".into(),
        session_token: None,
    }
}

fn on_loopback() -> Bucket {
    bucket(Some("http://127.0.0.1:9"))
}

fn on_real_server() -> Bucket {
    bucket(Some(&std::env::var("GPUDEPLOY_TEST_S3").expect("run this test through .ci/run")))
}

fn over<R: Future<Output = Reply> + Send>(
    bucket: &Bucket,
    network: impl Fn(HttpRequest) -> R + Send + Sync + 'static,
) -> S3 {
    S3::new(Client::over(HttpClient::new(Played(network)), bucket, None).unwrap())
}

fn reply(status: u16, headers: &[(&'static str, &str)], body: &str) -> Reply {
    let headers = [headers, &[("etag", "\"1\"")]].concat();
    Ok(crate::util::http::response(status, &headers, body.to_owned()).map(Into::into))
}

fn error_body(code: &str, message: &str) -> String {
    format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>")
}

fn reset() -> Reply {
    let error = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
    Err(HttpError::new(HttpErrorKind::Interrupted, error))
}

fn pieces_of(size: u64, modified_ns: i64) -> Vec<Piece> {
    let entry = Entry { path: "model".into(), size, mode: 0o644, modified_ns, ..Entry::default() };
    let piece = |offset| Piece { entry: entry.clone(), offset, len: PART_SIZE.min(size - offset) };
    (0..size).step_by(PART_SIZE as usize).map(piece).collect()
}

async fn write(store: &S3, pieces: &[Piece], byte: u8) -> TransferResult<()> {
    let size: u64 = pieces.iter().map(|piece| piece.len).sum();
    store.write(pieces, vec![byte; size as usize].into()).await
}

async fn commit(store: &S3, pieces: &[Piece]) -> TransferResult<()> {
    store.commit(std::slice::from_ref(&pieces[0].entry)).await
}

#[test]
fn the_region_is_found_wherever_a_reply_names_it_and_cannot_name_a_host() {
    let opt_in = "The ap-east-1 location constraint is incompatible for the region specific endpoint this request was sent to.";
    for (status, header, body, expected) in [
        (301, "eu-west-1", String::new(), Some("eu-west-1")),
        (400, "", "<Error><Region>eu-west-2</Region></Error>".into(), Some("eu-west-2")),
        (400, "", error_body("IllegalLocationConstraintException", opt_in), Some("ap-east-1")),
        (403, "eu-west-1", String::new(), None),
        (301, "example.invalid/", String::new(), None),
    ] {
        let mut headers = HeaderMap::new();
        if !header.is_empty() {
            headers.insert("x-amz-bucket-region", header.parse().unwrap());
        }
        let reply = ErrorReply::new(StatusCode::from_u16(status).unwrap(), &headers, &body);
        assert_eq!(reply.region.as_deref(), expected, "{status} {header} {body}");
    }
}

#[tokio::test]
async fn a_file_goes_only_to_the_host_of_the_buckets_own_region() {
    static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let store = over(&bucket(None), |request| async move {
        let host = request.uri().host().unwrap();
        lock(&SEEN).push(format!("{} {host}", request.method()));
        match (host.contains("eu-west-1"), request.method() == Method::PUT) {
            (false, _) => reply(301, &[("x-amz-bucket-region", "eu-west-1")], ""),
            (true, false) => reply(404, &[], ""),
            (true, true) => reply(200, &[], ""),
        }
    });
    write(&store, &pieces_of(10, 0), 1).await.unwrap();
    let expected = ["GET s3.us-east-1", "GET s3.eu-west-1", "PUT s3.eu-west-1"];
    assert_eq!(*lock(&SEEN), expected.map(|start| format!("{start}.amazonaws.com")));
}

#[tokio::test(start_paused = true)]
async fn pieces_are_retried_after_a_temporary_error_and_small_requests_fail_early() {
    let cases = [
        (reset as fn() -> Reply, true, "cannot reach s3://results at http://127.0.0.1:9"),
        (|| reply(502, &[], "<html>down</html>"), true, "502 Bad Gateway"),
        (|| reply(400, &[], &error_body("RequestTimeout", "idle")), true, "RequestTimeout"),
        (|| reply(507, &[], ""), false, "507"),
        (|| reply(404, &[], &error_body("NoSuchBucket", "")), false, "NoSuchBucket"),
        (|| reply(403, &[], &error_body("Bad", "test-secret-key")), false, "Forbidden: Bad: ***"),
        (|| reply(301, &[("x-amz-bucket-region", "eu-west-1")], ""), false, "is in eu-west-1"),
    ];
    for (answer, is_temporary, words) in cases {
        let store = over(&on_loopback(), move |_| async move { answer() });
        let small = pieces_of(10, 0);
        for error in [
            store.read(&small).await.unwrap_err(),
            write(&store, &small, 1).await.unwrap_err(),
            write(&store, &pieces_of(PART_SIZE + 1, 0)[1..], 1).await.unwrap_err(),
        ] {
            assert_eq!(matches!(error, TransferError::Unreachable(_)), is_temporary, "{error}");
        }
        for error in [
            store.put("a", Bytes::new()).await.unwrap_err(),
            store.get("a").await.unwrap_err(),
            store.remove("a").await.unwrap_err(),
        ] {
            assert!(matches!(&error, TransferError::Failed(why) if why.contains(words)), "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn four_full_batches_finish_at_two_megabits_a_second() {
    let store = over(&on_loopback(), |request| async move {
        if request.method() == Method::GET {
            return reply(404, &[], "");
        }
        // All requests share the link, so they all end with the last byte.
        tokio::time::sleep(Duration::from_secs(4 * PART_SIZE * 8 / 2_000_000 + 1)).await;
        reply(200, &[], "")
    });
    for files in [1, 8] {
        let batch = vec![pieces_of(PART_SIZE / files, 0).remove(0); files as usize];
        try_join_all((0..4).map(|_| write(&store, &batch, 1))).await.unwrap();
    }
}

#[tokio::test]
async fn a_key_that_expires_during_a_transfer_is_renewed() {
    let network = Played(|request: HttpRequest| async move {
        match request.headers().get("x-amz-security-token") {
            Some(token) if token == "new" => reply(200, &[], ""),
            _ => reply(400, &[], &error_body("ExpiredToken", "")),
        }
    });
    let old = on_loopback();
    let new = Bucket { session_token: Some("new".into()), ..old.clone() };
    let renew = Arc::new(move || Some(new.clone()));
    let store = S3::new(Client::over(HttpClient::new(network), &old, Some(renew)).unwrap());
    store.put("a", Bytes::new()).await.unwrap();
}

/// Writes the last piece of a large file, and returns the id of its upload.
async fn start_upload(store: &S3, modified_ns: i64) -> String {
    let pieces = pieces_of(PART_SIZE + 1, modified_ns);
    write(store, &pieces[1..], 1).await.unwrap();
    store.uploads.start(&key(&store.prefix, "model"), &pieces[0].entry).await.unwrap()
}

/// Whether the server still takes parts for this upload.
async fn is_open(bucket: &Bucket, id: &String) -> bool {
    let store = S3::open(bucket).unwrap();
    let path = &key(&store.prefix, "model");
    let request = store
        .client
        .call(REQUEST_LIMIT, |api| async move { api.put_part(path, id, 1, "x".into()).await });
    match request.await {
        Err(RequestError::Missing(_)) => false,
        sent => sent.map(|_| true).unwrap(),
    }
}

#[tokio::test]
#[ignore = "needs an S3 server"]
async fn an_upload_is_aborted_on_request_by_a_newer_version_and_at_the_drop() {
    let bucket = on_real_server();
    let store = S3::open(&bucket).unwrap();
    let first = start_upload(&store, 1).await;
    assert!(is_open(&bucket, &first).await);
    assert!(commit(&store, &pieces_of(PART_SIZE + 1, 1)).await.is_err(), "a part is missing");
    store.abort("model").await;
    assert!(!is_open(&bucket, &first).await);

    let second = start_upload(&store, 1).await;
    let third = start_upload(&store, 2).await;
    assert!(!is_open(&bucket, &second).await && is_open(&bucket, &third).await);
    drop(store);
    // On a busy machine the abort can outlast the drop. The limit only keeps a broken test from hanging.
    let gone = async { while is_open(&bucket, &third).await {} };
    tokio::time::timeout(REQUEST_LIMIT, gone).await.unwrap();
}

#[tokio::test]
#[ignore = "needs an S3 server"]
async fn completing_is_safe_to_repeat_and_never_takes_an_older_file_for_the_new_one() {
    static HAS_FORGOTTEN: AtomicBool = AtomicBool::new(false);
    let real = HttpClient::new(Network::loopback().unwrap().0);
    // The first upload is completed and its reply is lost. After that the server knows no upload.
    let store = over(&on_real_server(), move |request| {
        let real = real.clone();
        async move {
            let names_upload =
                request.uri().query().is_some_and(|query| query.contains("uploadId"));
            if request.method() != Method::POST || !names_upload {
                real.execute(request).await
            } else if HAS_FORGOTTEN.swap(true, Ordering::Relaxed) {
                reply(404, &[], &error_body("NoSuchUpload", ""))
            } else {
                real.execute(request).await?.into_body().bytes().await?;
                reset()
            }
        }
    });
    let pieces = pieces_of(PART_SIZE + 1, 1);
    write(&store, &pieces, 1).await.unwrap();
    commit(&store, &pieces).await.unwrap();
    commit(&store, &pieces).await.unwrap();
    store.abort("model").await;
    assert_eq!(store.read(&pieces[1..]).await.unwrap(), [1].as_slice());

    write(&store, &pieces, 2).await.unwrap();
    assert!(commit(&store, &pieces).await.unwrap_err().to_string().contains("NoSuchUpload"));
}
