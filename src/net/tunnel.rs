//! What the sidecar and the agent agree on. Agents on workers may be of another release than the sidecar, so a change
//! that either couldn't ignore needs a new protocol name.
//!
//! The agent dials the tenant's endpoint with the protocol [`TUNNEL`], and then *serves* HTTP/2 on that connection.
//! The sidecar asks `GET /agent`, now and again later, and names itself in the headers. The agent answers with its
//! token and its node's addresses, or with 409 if it already has a tunnel to this sidecar. Each `CONNECT` after that
//! is one connection of the API server's.

use std::time::Duration;

pub const TUNNEL: &[u8] = b"matryoshka-tunnel/1";
/// Inside this TLS is one pod's own connection to the API server.
pub const WRAPPED: &[u8] = b"matryoshka-wrapped/1";

pub const GREETING_PATH: &str = "/agent";
/// New for each run of a sidecar.
pub const SIDECAR_HEADER: &str = "matryoshka-sidecar";
/// Its pod's, as in the API server's Lease.
pub const HOSTNAME_HEADER: &str = "matryoshka-hostname";
/// Separated by commas.
pub const ADDRESSES_HEADER: &str = "matryoshka-addresses";
/// Why a `CONNECT` failed.
pub const ERROR_HEADER: &str = "matryoshka-error";

/// All that a stalled stream can make us hold.
pub const STREAM_WINDOW: u32 = 512 << 10;
/// As good as unlimited, so that stalled streams never use up the others' share.
pub const CONNECTION_WINDOW: u32 = i32::MAX.unsigned_abs();
pub const FRAME_SIZE: u32 = 64 << 10;
pub const STREAMS: u32 = 2048;
/// A silent tunnel is pinged after this long, and dropped after as long again.
pub const PING_PERIOD: Duration = Duration::from_secs(5);

/// Stalled streams' frames push a busy stream's to the top of the heap, which glibc would then return and fetch again
/// with every window. Once a block this large has been freed, it leaves twice as much alone: see mallopt(3).
pub fn steady_the_heap() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(4 * STREAM_WINDOW as usize)));
}
