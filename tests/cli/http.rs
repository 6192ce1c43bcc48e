//! Small HTTP servers on loopback, for tests that stand in for one or change the replies of a real one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

/// `answer` gets the lines of a request's head, and gives a status, with any further headers, and a body. Returns the address.
pub fn serve(answer: impl Fn(&[String]) -> (String, Vec<u8>) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&connection)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let (status, body) = answer(&head);
            let _ = connection.write_all(&reply(&status, &body));
        }
    });
    address
}

/// The bytes of a reply. `status` may be followed by further headers.
pub fn reply(status: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

/// Stands in front of the server at `upstream`, and returns its own address.
///
/// `answer` gets a request's head, and a function that passes the request on. Both give the bytes of a whole reply.
pub fn relay(
    upstream: &str,
    answer: impl Fn(&str, &dyn Fn() -> Vec<u8>) -> Vec<u8> + Send + Sync + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let upstream = upstream.trim_start_matches("http://").to_owned();
    let handle = Arc::new(move |mut connection: TcpStream| {
        let (head, body) = read_request(&connection)?;
        let pass_on = || {
            let mut server = TcpStream::connect(&upstream).unwrap();
            let request = [head.as_bytes(), b"connection: close\r\n\r\n", &body].concat();
            let mut reply = Vec::new();
            let _ = server.write_all(&request).and_then(|()| server.read_to_end(&mut reply));
            reply
        };
        connection.write_all(&answer(&head, &pass_on)).ok()
    });
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || handle(connection));
        }
    });
    address
}

/// A request's head, without the empty line that ends it, and its body.
pub fn read_request(connection: &TcpStream) -> Option<(String, Vec<u8>)> {
    let mut reader = BufReader::new(connection);
    let lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head: String = lines.map(|line| line + "\r\n").collect();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    (!head.is_empty()).then_some((head, body))
}
