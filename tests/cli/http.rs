//! A small HTTP server on loopback, for tests that stand in for one.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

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
            let _ = write!(
                connection,
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                body.len()
            )
            .and(connection.write_all(&body));
        }
    });
    address
}
