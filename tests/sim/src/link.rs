//! Endpoints, for connecting queue pairs through the CM.

use std::net::{IpAddr, SocketAddr};

use winverbs_abi::{
    ConnectParameters, EndpointAccept, EndpointBind, EndpointConnect, EndpointCreate,
    EndpointGetRequest, EndpointInfo, EndpointListen, EndpointQuery, EndpointResolve,
    EndpointState, Handle,
};

use crate::{Call, Side};

impl Side {
    /// A new endpoint of this side, with a path to the peer.
    pub fn resolve(&self, peer: IpAddr, port: u16) -> Link<'_> {
        let link = self.spare();
        let peer = SocketAddr::new(peer, port).into();
        self.client
            .call(EndpointResolve { endpoint: link.endpoint, peer, ..<_>::default() })
            .unwrap();
        link
    }

    pub fn spare(&self) -> Link<'_> {
        Link { side: self, endpoint: self.client.create(EndpointCreate::default()) }
    }

    pub fn listen(&self, address: IpAddr, port: u16, backlog: u32) -> Link<'_> {
        let link @ Link { endpoint, .. } = self.spare();
        self.client
            .call(EndpointBind { endpoint, address: SocketAddr::new(address, port).into() })
            .unwrap();
        self.client.call(EndpointListen { endpoint, backlog, ..<_>::default() }).unwrap();
        link
    }
}

/// An endpoint, and the side whose queue pair it names.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub side: &'a Side,
    pub endpoint: Handle,
}

impl<'a> Link<'a> {
    pub fn parameters(&self) -> ConnectParameters {
        let (endpoint, qp) = (self.endpoint, self.side.qp);
        ConnectParameters {
            endpoint,
            qp,
            retry_count: 7,
            rnr_retry_count: 7,
            ack_timeout: 14,
            ..<_>::default()
        }
    }

    pub fn connect(&self) -> Call<EndpointConnect> {
        self.side.client.start(EndpointConnect { parameters: self.parameters() })
    }

    pub fn accept(&self) -> Call<EndpointAccept> {
        self.side.client.start(EndpointAccept { parameters: self.parameters() })
    }

    pub fn get_request(&self, spare: Link<'_>) -> Call<EndpointGetRequest> {
        self.side
            .client
            .start(EndpointGetRequest { listener: self.endpoint, spare: spare.endpoint })
    }

    /// Runs the world until this listener has a request, and gives that to `side`.
    #[track_caller]
    pub fn next_request<'b>(&self, side: &'b Side) -> Link<'b> {
        let spare = side.spare();
        self.get_request(spare).output();
        spare
    }

    pub fn disconnect(&self) -> Call<winverbs_abi::EndpointDisconnect> {
        self.side
            .client
            .start(winverbs_abi::EndpointDisconnect { endpoint: self.endpoint, qp: self.side.qp })
    }

    pub fn notify_disconnect(&self) -> Call<winverbs_abi::EndpointDisconnectNotify> {
        self.side.client.start(winverbs_abi::EndpointDisconnectNotify { endpoint: self.endpoint })
    }

    pub fn destroy(&self) {
        self.side.client.call(winverbs_abi::Destroy { object: self.endpoint }).unwrap();
    }

    pub fn info(&self) -> EndpointInfo {
        self.side.client.call(EndpointQuery { endpoint: self.endpoint }).unwrap()
    }

    pub fn state(&self) -> EndpointState {
        EndpointState::from_code(self.info().state).unwrap()
    }
}
