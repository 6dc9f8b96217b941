//! The protocol between an API server's sidecar and the agent on a tenant's node. The two may be of different releases,
//! so a change that either side couldn't ignore needs a new protocol name.
//!
//! The agent dials the tenant's endpoint with the ALPN protocol [`TUNNEL`], and then *serves* HTTP/2 on that
//! connection. The sidecar sends the *greeting*, `GET /agent`, at once and then periodically, and identifies itself in
//! the headers. The agent responds with its token, or with 409 if it already has a tunnel to this sidecar.
//! Each later `CONNECT` carries one outgoing connection of the API server.

use std::time::Duration;

/// The ALPN protocol of an agent's tunnel.
pub const TUNNEL: &[u8] = b"matryoshka-tunnel/1";
/// A TLS connection with this ALPN protocol carries one pod's own TLS connection to the API server.
pub const WRAPPED: &[u8] = b"matryoshka-wrapped/1";

pub const GREETING_PATH: &str = "/agent";
/// The sidecar's ID, which changes each time it starts.
pub const SIDECAR_HEADER: &str = "matryoshka-sidecar";
/// The hostname of the sidecar's pod, which is also in the API server's Lease.
pub const HOSTNAME_HEADER: &str = "matryoshka-hostname";
/// Why a `CONNECT` failed.
pub const ERROR_HEADER: &str = "matryoshka-error";

/// The most data that is buffered for a stalled stream.
pub const STREAM_WINDOW: u32 = 512 << 10;
/// This is effectively unlimited, so that stalled streams never use up the other streams' window.
pub const CONNECTION_WINDOW: u32 = i32::MAX.unsigned_abs();
pub const FRAME_SIZE: u32 = 64 << 10;
pub const STREAMS: u32 = 2048;
/// An idle tunnel is pinged after this long, and closed if the ping has no response after the same time again.
pub const PING_PERIOD: Duration = Duration::from_secs(5);

/// Stops glibc from returning the tunnel's buffers to the kernel only to request them again.
///
/// The frames of stalled streams push those of a busy stream to the top of the heap, which glibc would then release and
/// reallocate for every window. Freeing a block this large raises the trim threshold to twice its size: see mallopt(3).
pub fn raise_heap_trim_threshold() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(4 * STREAM_WINDOW as usize)));
}
