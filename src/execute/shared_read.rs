//! Lets the guards of a batch share a list of Nodes. Each gets the answer to a read that began after it asked, so none
//! goes by older news than a read of its own could have given.

use std::cell::Cell;

use tokio::sync::Mutex;

pub struct SharedRead<T> {
    /// How many reads have begun.
    begun: Cell<u64>,
    /// The last read that ended, with its number. Whoever is reading holds the lock.
    latest: Mutex<Option<(u64, T)>>,
}

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self { begun: Cell::new(0), latest: Mutex::new(None) }
    }
}

impl<T: Clone> SharedRead<T> {
    pub async fn fresh(&self, read: impl Future<Output = T>) -> T {
        let too_old = self.begun.get();
        let mut latest = self.latest.lock().await;
        if let Some((_, answer)) = latest.as_ref().filter(|(number, _)| *number > too_old) {
            return answer.clone();
        }
        self.begun.set(self.begun.get() + 1);
        let answer = read.await;
        *latest = Some((self.begun.get(), answer.clone()));
        answer
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn many_share_a_read_but_none_that_began_before_they_asked() {
        let (shared, reads) = (SharedRead::default(), Cell::new(0));
        let read = async || {
            reads.set(reads.get() + 1);
            tokio::task::yield_now().await;
            reads.get()
        };
        assert_eq!(join_all((0..5).map(|_| shared.fresh(read()))).await, [1, 2, 2, 2, 2]);
        assert_eq!(shared.fresh(read()).await, 3);
    }
}
