//! The enums and flags of `verbs.h`.

constants! {
    enum ibv_mtu {
        IBV_MTU_256 = 1,
        IBV_MTU_512 = 2,
        IBV_MTU_1024 = 3,
        IBV_MTU_2048 = 4,
        IBV_MTU_4096 = 5,
    }
    enum ibv_port_state {
        IBV_PORT_DOWN = 1,
        IBV_PORT_INIT = 2,
        IBV_PORT_ARMED = 3,
        IBV_PORT_ACTIVE = 4,
    }
    enum ibv_qp_type {
        IBV_QPT_RC = 2,
        IBV_QPT_UC = 3,
        IBV_QPT_UD = 4,
    }
    enum ibv_qp_state {
        IBV_QPS_RESET = 0,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
    }
    enum ibv_wr_opcode {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    }
    enum ibv_wc_opcode {
        IBV_WC_SEND = 0,
        IBV_WC_RDMA_WRITE = 1,
        IBV_WC_RDMA_READ = 2,
        IBV_WC_COMP_SWAP = 3,
        IBV_WC_FETCH_ADD = 4,
        IBV_WC_RECV = 128,
        IBV_WC_RECV_RDMA_WITH_IMM = 129,
    }
    enum ibv_wc_status {
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,
    }

    // These give the number of each bit.
    flags ibv_access_flags {
        IBV_ACCESS_LOCAL_WRITE = 0,
        IBV_ACCESS_REMOTE_WRITE = 1,
        IBV_ACCESS_REMOTE_READ = 2,
        IBV_ACCESS_REMOTE_ATOMIC = 3,
        IBV_ACCESS_ON_DEMAND = 6,
        IBV_ACCESS_RELAXED_ORDERING = 20,
    }
    flags ibv_odp_general_caps {
        IBV_ODP_SUPPORT = 0,
    }
    flags ibv_send_flags {
        IBV_SEND_FENCE = 0,
        IBV_SEND_SIGNALED = 1,
        IBV_SEND_SOLICITED = 2,
        IBV_SEND_INLINE = 3,
    }
    flags ibv_qp_attr_mask {
        IBV_QP_STATE = 0,
        IBV_QP_ACCESS_FLAGS = 3,
        IBV_QP_PKEY_INDEX = 4,
        IBV_QP_PORT = 5,
        IBV_QP_QKEY = 6,
        IBV_QP_AV = 7,
        IBV_QP_PATH_MTU = 8,
        IBV_QP_TIMEOUT = 9,
        IBV_QP_RETRY_CNT = 10,
        IBV_QP_RNR_RETRY = 11,
        IBV_QP_RQ_PSN = 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 13,
        IBV_QP_MIN_RNR_TIMER = 15,
        IBV_QP_SQ_PSN = 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 17,
        IBV_QP_DEST_QPN = 20,
    }
}
