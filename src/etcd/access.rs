//! Users and roles in a shared store. A client is the user that its certificate's common name names.

use prost::Message;

use super::{Connection, Error, messages::Range};

const ROOT: &str = "root";
const READ_AND_WRITE: i32 = 2;

/// Of a user or a role, and for a grant also the role.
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

fn named(name: &str) -> Names {
    Names { name: name.into(), role: String::new() }
}

/// Lets each step run twice.
fn unless(words: &str, answer: Result<(), Error>) -> Result<(), Error> {
    answer.or_else(|error| if error.to_string().contains(words) { Ok(()) } else { Err(error) })
}

impl Connection {
    pub async fn checks_users(&self) -> Result<bool, Error> {
        Ok(self.ask::<AuthStatus>("/etcdserverpb.Auth/AuthStatus", Names::default()).await?.is_enabled)
    }

    /// From then on, a client can do only what its user may. `admins` may do all.
    pub async fn check_users(&self, admins: &[&str]) -> Result<(), Error> {
        self.add_role(ROOT).await?;
        for admin in [ROOT].iter().chain(admins) {
            self.add_user(admin, ROOT).await?;
        }
        self.command("/etcdserverpb.Auth/AuthEnable", Names::default()).await
    }

    async fn add_role(&self, name: &str) -> Result<(), Error> {
        unless("already exists", self.command("/etcdserverpb.Auth/RoleAdd", named(name)).await)
    }

    async fn add_user(&self, name: &str, role: &str) -> Result<(), Error> {
        let user = AddUser { name: name.into(), options: UserOptions { no_password: true } };
        unless("already exists", self.command("/etcdserverpb.Auth/UserAdd", user).await)?;
        self.command("/etcdserverpb.Auth/UserGrantRole", Names { name: name.into(), role: role.into() }).await
    }

    /// Gives the user a role of its name, for the keys that start so. It writes nothing if that is done.
    pub async fn admit(&self, user: &str, prefix: &str) -> Result<(), Error> {
        match self.ask::<User>("/etcdserverpb.Auth/UserGet", named(user)).await {
            Ok(found) if found.roles == [user] => return Ok(()),
            answer => unless("not found", answer.map(drop))?,
        }
        self.add_role(user).await?;
        let Range { key, end, .. } = Range::under(prefix, false);
        let grant = Grant { role: user.into(), permission: Permission { type_: READ_AND_WRITE, key, end } };
        self.command("/etcdserverpb.Auth/RoleGrantPermission", grant).await?;
        self.add_user(user, user).await
    }

    /// The keys go last, so that an API server that still runs can't write more.
    pub async fn expel(&self, user: &str, prefix: &str) -> Result<(), Error> {
        for method in ["/etcdserverpb.Auth/UserDelete", "/etcdserverpb.Auth/RoleDelete"] {
            unless("not found", self.command(method, named(user)).await)?;
        }
        self.delete(prefix).await
    }
}
