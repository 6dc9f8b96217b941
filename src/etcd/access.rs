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

/// The users, the roles, or the roles of one user.
#[derive(Clone, Message)]
struct NameList {
    #[prost(string, repeated, tag = "2")]
    names: Vec<String>,
}

#[derive(Clone, Message)]
struct Role {
    #[prost(message, repeated, tag = "2")]
    permissions: Vec<Permission>,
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

    async fn list(&self, method: &'static str) -> Result<Vec<String>, Error> {
        Ok(self.clone().for_large_answers().request::<NameList>(method, Names::default()).await?.names)
    }

    /// Ensures a role with access to the prefix, and a user with that role. It writes nothing if both exist.
    pub async fn add_tenant(&self, role: &str, user: &str, prefix: &str) -> Result<(), Error> {
        match self.request::<NameList>("/etcdserverpb.Auth/UserGet", name_only(user)).await {
            Ok(roles) if roles.names == [role] => return Ok(()),
            answer => ignore_error("not found", answer.map(drop))?,
        }
        self.add_role(role).await?;
        let Range { key, end, .. } = Range::under(prefix, false);
        let grant = Grant { role: role.into(), permission: Permission { type_: READ_AND_WRITE, key, end } };
        self.execute("/etcdserverpb.Auth/RoleGrantPermission", grant).await?;
        self.add_user(user, role).await
    }

    /// Deletes a tenant's users, whose names all start with that of its role, except for `kept`.
    pub async fn remove_users(&self, role: &str, kept: Option<&str>) -> Result<(), Error> {
        let users = self.list("/etcdserverpb.Auth/UserList").await?;
        for user in users.iter().filter(|user| user.starts_with(role) && Some(user.as_str()) != kept) {
            ignore_error("not found", self.execute("/etcdserverpb.Auth/UserDelete", name_only(user)).await)?;
        }
        Ok(())
    }

    /// Deletes a tenant's users, role and keys. The keys go last, so that a running API server can't write new ones.
    pub async fn remove_tenant(&self, role: &str, prefix: &str) -> Result<(), Error> {
        self.remove_users(role, None).await?;
        ignore_error("not found", self.execute("/etcdserverpb.Auth/RoleDelete", name_only(role)).await)?;
        self.delete(prefix).await
    }

    pub async fn roles(&self) -> Result<Vec<String>, Error> {
        self.list("/etcdserverpb.Auth/RoleList").await
    }

    /// Returns the key prefixes that a role has access to.
    pub async fn prefixes(&self, role: &str) -> Result<Vec<String>, Error> {
        let permissions = self.request::<Role>("/etcdserverpb.Auth/RoleGet", name_only(role)).await?.permissions;
        Ok(permissions.into_iter().filter_map(|permission| String::from_utf8(permission.key).ok()).collect())
    }
}
