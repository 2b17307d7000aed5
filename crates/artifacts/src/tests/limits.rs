//! Downloads that are one byte past their limit.

use axum::Router;
use axum::body::Body;
use axum::http::Uri;
use axum::http::header::CONTENT_LENGTH;
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use orbiter_testkit::artifacts::{Server, sha256};
use serde_json::json;

use super::{catalog, empty_cache, failure, image, kubeadm_at};

#[tokio::test]
async fn a_binary_past_1_gib_is_refused_at_its_first_bytes() {
    let server = Server::start(Router::new().fallback(async |uri: Uri| {
        if uri.path().ends_with(".sha256") {
            return sha256(b"").into_response();
        }
        let start = stream::iter([std::io::Result::Ok("x")]).chain(stream::pending());
        ([(CONTENT_LENGTH, (1 << 30) + 1)], Body::from_stream(start)).into_response()
    }));
    let refusal = failure(&empty_cache().1, &kubeadm_at(&server.url)).await;
    assert!(refusal.contains("longer than the 1073741824 bytes"), "{refusal}");
}

#[tokio::test]
async fn a_manifest_past_4_mib_and_an_image_past_32_gib_are_refused() {
    let blob = |size: u64| json!({"mediaType": "application/octet-stream", "digest": format!("sha256:{}", sha256(b"")), "size": size});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob(2),
        "layers": [blob(32 << 30), blob(1)],
    });
    for (size, cause) in [(4 << 20, "over the limit of 32 GiB"), ((4 << 20) + 1, "longer than the 4194304 bytes")] {
        let mut padded = manifest.to_string().into_bytes();
        padded.resize(size, b' ');
        let server = Server::start(Router::new().fallback(async move || padded));
        let spec = json!({"images": ["example.org/app:1"], "mirrors": {"registries": {"example.org": server.url}}});
        let refusal = failure(&empty_cache().1, &image(&catalog(&spec.to_string(), "1.34.3"), "example.org/app")).await;
        assert!(refusal.contains(cause), "{refusal}");
    }
}
