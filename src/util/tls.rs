//! TLS between a client and one agent, which makes its own certificate. The client trusts only that certificate.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
};
use tokio_rustls::TlsAcceptor;

use super::home::write_private;
use super::sha256_hex;

/// Returns the server's side, and its certificate's fingerprint. The key is kept in `file`, for after a restart.
pub fn acceptor(file: &Path) -> Result<(TlsAcceptor, String), Box<dyn Error>> {
    if !file.exists() {
        let made = rcgen::generate_simple_self_signed(["gpudeploy".to_owned()])?;
        let pair = (made.cert.der().to_vec(), made.signing_key.serialize_der());
        write_private(&std::path::absolute(file)?, &serde_json::to_vec(&pair)?)?;
    }
    let (certificate, key): (Vec<u8>, Vec<u8>) = serde_json::from_slice(&std::fs::read(file)?)?;
    let fingerprint = sha256_hex(&certificate);
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key).into())?;
    Ok((Arc::new(config).into(), fingerprint))
}

/// The client's side. The handshake fails, with nothing sent, unless the server holds the key of this certificate.
pub fn pinned_to(fingerprint: &str) -> Result<ClientConfig, rustls::Error> {
    let crypto = Arc::new(aws_lc_rs::default_provider());
    let pin = Pin { fingerprint: fingerprint.into(), crypto: crypto.clone() };
    let builder = ClientConfig::builder_with_provider(crypto).with_protocol_versions(&[&TLS13])?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(pin)).with_no_client_auth())
}

#[derive(Debug)]
struct Pin {
    fingerprint: String,
    crypto: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match sha256_hex(certificate) == self.fingerprint {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.crypto.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.crypto.signature_verification_algorithms.supported_schemes()
    }
}
