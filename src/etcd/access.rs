//! Users and roles in a shared etcd. etcd takes a client's user name from its certificate's common name.

use prost::Message;

use super::{Connection, Error, messages::Range};

const ROOT: &str = "root";
const READ_AND_WRITE: i32 = 2;

/// The name of a user or a role. A request that grants a role to a user sets both fields.
#[derive(Clone, Message)]
struct Names {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    role: String,
}

#[derive(Clone, Message)]
struct AddUser {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "3")]
    options: UserOptions,
}

#[derive(Clone, Message)]
struct UserOptions {
    #[prost(bool, tag = "1")]
    no_password: bool,
}

#[derive(Clone, Message)]
struct User {
    #[prost(string, repeated, tag = "2")]
    roles: Vec<String>,
}

#[derive(Clone, Message)]
struct Grant {
    #[prost(string, tag = "1")]
    role: String,
    #[prost(message, required, tag = "2")]
    permission: Permission,
}

#[derive(Clone, Message)]
struct Permission {
    #[prost(int32, tag = "1")]
    type_: i32,
    #[prost(bytes = "vec", tag = "2")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    end: Vec<u8>,
}

#[derive(Clone, Message)]
struct AuthStatus {
    #[prost(bool, tag = "2")]
    is_enabled: bool,
}

fn name_only(name: &str) -> Names {
    Names { name: name.into(), role: String::new() }
}

/// Ignores an error that contains these words, which makes a call idempotent.
fn ignore_error(words: &str, answer: Result<(), Error>) -> Result<(), Error> {
    answer.or_else(|error| if error.to_string().contains(words) { Ok(()) } else { Err(error) })
}

impl Connection {
    pub async fn is_auth_enabled(&self) -> Result<bool, Error> {
        Ok(self.request::<AuthStatus>("/etcdserverpb.Auth/AuthStatus", Names::default()).await?.is_enabled)
    }

    /// Enables authentication, which limits each client to its user's permissions. `admins` get the root role.
    pub async fn enable_auth(&self, admins: &[&str]) -> Result<(), Error> {
        self.add_role(ROOT).await?;
        for admin in [ROOT].iter().chain(admins) {
            self.add_user(admin, ROOT).await?;
        }
        self.execute("/etcdserverpb.Auth/AuthEnable", Names::default()).await
    }

    async fn add_role(&self, name: &str) -> Result<(), Error> {
        ignore_error("already exists", self.execute("/etcdserverpb.Auth/RoleAdd", name_only(name)).await)
    }

    async fn add_user(&self, name: &str, role: &str) -> Result<(), Error> {
        let user = AddUser { name: name.into(), options: UserOptions { no_password: true } };
        ignore_error("already exists", self.execute("/etcdserverpb.Auth/UserAdd", user).await)?;
        self.execute("/etcdserverpb.Auth/UserGrantRole", Names { name: name.into(), role: role.into() }).await
    }

    /// Ensures a user and a role of the same name, with access to the prefix. It writes nothing if both exist.
    pub async fn add_tenant(&self, user: &str, prefix: &str) -> Result<(), Error> {
        match self.request::<User>("/etcdserverpb.Auth/UserGet", name_only(user)).await {
            Ok(existing) if existing.roles == [user] => return Ok(()),
            answer => ignore_error("not found", answer.map(drop))?,
        }
        self.add_role(user).await?;
        let Range { key, end, .. } = Range::under(prefix, false);
        let grant = Grant { role: user.into(), permission: Permission { type_: READ_AND_WRITE, key, end } };
        self.execute("/etcdserverpb.Auth/RoleGrantPermission", grant).await?;
        self.add_user(user, user).await
    }

    /// Deletes a tenant's user, role and keys. The keys go last, so that a running API server can't write new ones.
    pub async fn remove_tenant(&self, user: &str, prefix: &str) -> Result<(), Error> {
        for method in ["/etcdserverpb.Auth/UserDelete", "/etcdserverpb.Auth/RoleDelete"] {
            ignore_error("not found", self.execute(method, name_only(user)).await)?;
        }
        self.delete(prefix).await
    }
}
