//! Gives a tenant's node the address at which its pods reach the node agent, which forwards them to the API server.
//! The node needs an extra address, because a Service's endpoint can't be a loopback or link-local one.

use std::{io, net::IpAddr};

/// Adds the address to the loopback interface, if it isn't there. This needs `CAP_NET_ADMIN`.
#[cfg(target_os = "linux")]
pub fn add(address: IpAddr) -> io::Result<()> {
    use std::io::Read;

    use socket2::{Domain, Socket, Type};

    const NETLINK: i32 = 16;
    let mut socket = Socket::new(Domain::from(NETLINK), Type::DGRAM, None)?;
    socket.send(&request(address))?;
    // The acknowledgement is a header, followed by zero or a negated error number.
    let mut answer = [0; 20];
    socket.read_exact(&mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

#[cfg(not(target_os = "linux"))]
pub fn add(_: IpAddr) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Returns the `RTM_NEWADDR` message that adds the address. See rtnetlink(7).
#[cfg(target_os = "linux")]
fn request(address: IpAddr) -> Vec<u8> {
    const NEW_ADDRESS: u16 = 20;
    const REQUEST_ACKNOWLEDGE_REPLACE_CREATE: u16 = 0x1 | 0x4 | 0x100 | 0x400;
    const NO_DUPLICATE_DETECTION: u8 = 2;
    const HOST_SCOPE: u8 = 254;
    const LOOPBACK_INDEX: u32 = 1;
    const LOCAL_ADDRESS: u16 = 2;
    let (family, size, octets): (u8, u8, Vec<u8>) = match address {
        IpAddr::V4(address) => (2, 4, address.octets().into()),
        IpAddr::V6(address) => (10, 16, address.octets().into()),
    };
    [
        &(28 + u32::from(size)).to_ne_bytes()[..],
        &NEW_ADDRESS.to_ne_bytes(),
        &REQUEST_ACKNOWLEDGE_REPLACE_CREATE.to_ne_bytes(),
        &[0; 8],
        &[family, size * 8, NO_DUPLICATE_DETECTION, HOST_SCOPE],
        &LOOPBACK_INDEX.to_ne_bytes(),
        &(4 + u16::from(size)).to_ne_bytes(),
        &LOCAL_ADDRESS.to_ne_bytes(),
        &octets,
    ]
    .concat()
}
